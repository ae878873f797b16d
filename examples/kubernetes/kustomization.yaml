# Two replicas of kvroute in front of the pods labelled app=vllm.
#   kubectl create secret generic kvroute --from-literal=token="$(openssl rand -hex 16)"
#   kubectl apply -k examples/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - policy.yaml
  - router.yaml
  - engines.yaml
  - valkey.yaml
images:
  - name: kvroute
    newName: registry.example/kvroute # where you pushed the image from ../Dockerfile
    newTag: 0.1.0
