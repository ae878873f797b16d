# Replicas of kvroute in front of a fleet's pods. Push the image of ../../Dockerfile first.
#   helm install kvroute examples/helm/kvroute --set image.repository=REGISTRY/kvroute
apiVersion: v2
name: kvroute
description: A KV-cache-aware router for LLM serving, as a proxy or as a gateway's endpoint picker
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
