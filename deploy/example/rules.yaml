apiVersion: v1
kind: ConfigMap
metadata:
  name: failopen
data:
  config.yaml: |
    version: 1
    upstream:
      url: https://127.0.0.1:9443
    rules:
      - name: control-plane
        match: {preset: control-plane}
        timeout: 1s
        fallback: allow
      - name: shop
        match: {namespaces: [shop], scope: Namespaced}
        except: {resources: [secrets, roles, rolebindings]}
        timeout: 2s
        fallback:
          action: allow
          budget: {allows: 100, per: 1m, outage: 30m}
          recheck: true
      - name: everything-else
        timeout: 2s
        fallback: deny
