# kustomize needs no kind or apiVersion here.
resources: [shop.yaml]
