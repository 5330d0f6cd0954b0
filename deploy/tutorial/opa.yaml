# Open Policy Agent with no proxy, as docs/tutorial.md begins. It checks every write in the namespace team-a.
apiVersion: v1
kind: Namespace
metadata:
  name: opa
---
apiVersion: v1
kind: Namespace
metadata:
  name: team-a
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: policy
  namespace: opa
data:
  main.rego: |
    package system

    main := {
      "apiVersion": "admission.k8s.io/v1",
      "kind": "AdmissionReview",
      "response": object.union({"uid": input.request.uid}, verdict),
    }

    default verdict := {"allowed": true}

    verdict := {"allowed": false, "status": {"code": 403, "message": "passwords belong in a Secret"}} if {
      input.request.kind.kind == "ConfigMap"
      input.request.object.data.password
    }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: opa
  namespace: opa
spec:
  replicas: 2
  selector:
    matchLabels: {app: opa}
  template:
    metadata:
      labels: {app: opa}
    spec:
      # So that the game day's debug container can send OPA a signal.
      shareProcessNamespace: true
      securityContext: {runAsUser: 1000}
      containers:
        - name: opa
          image: openpolicyagent/opa:1.17.0
          args:
            - run
            - --server
            - --addr=:8443
            - --diagnostic-addr=http://:8282
            - --tls-cert-file=/tls/tls.crt
            - --tls-private-key-file=/tls/tls.key
            - --log-level=error
            - --skip-version-check
            - /policy/main.rego
          ports:
            - {name: https, containerPort: 8443}
          readinessProbe:
            httpGet: {port: 8282, path: /health}
            periodSeconds: 2
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: policy, mountPath: /policy, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: webhook-server-cert}
        - name: policy
          configMap: {name: policy}
---
apiVersion: v1
kind: Service
metadata:
  name: opa
  namespace: opa
spec:
  selector: {app: opa}
  ports:
    - {port: 443, targetPort: https}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: opa
webhooks:
  - name: opa.example.com
    clientConfig:
      service: {namespace: opa, name: opa}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: team-a}
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: ["*"], apiVersions: ["*"], resources: ["*"], scope: Namespaced}
    failurePolicy: Fail
    timeoutSeconds: 10
    sideEffects: None
    admissionReviewVersions: [v1]
