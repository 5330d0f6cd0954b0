# These hold the Service's name, so they must follow a namePrefix or nameSuffix.
nameReference:
  - kind: Service
    fieldSpecs:
      - {kind: Deployment, path: spec/template/spec/subdomain}
      - {kind: Deployment, path: spec/template/metadata/annotations/failopen\/service}
