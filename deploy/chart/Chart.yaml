apiVersion: v2
name: failopen
description: failopen as a Deployment of its own, in front of an admission webhook's Service
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
