apiVersion: v2
name: switchyard
description: A replacement for kube-proxy that watches the API server once and sends each node only what changed
type: application
version: 0.2.0
appVersion: v0.2.0
# Tokens name their pod's node from 1.30 on.
kubeVersion: ">=1.30.0-0"
