name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # the upgrade drill builds the released commit
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
          init-shell: none
      - name: Load the kernel modules that a container cannot
        run: sudo modprobe -a br_netfilter overlay
      # The tests take Debian's packages, and need root. Each volume is a place
      # where overlays may be mounted, which the container's own overlay forbids.
      # The cluster needs the real root cgroup, the only one that may both hold
      # processes and hand controllers down.
      - name: Run .ci/run on Debian
        run: |
          docker run --rm --init --privileged --cgroupns=host \
            --volume "$PWD:/checkout:ro" \
            --volume "$RUNNER_TEMP/bin/micromamba:/usr/local/bin/micromamba:ro" \
            --volume /src --volume /root --volume /var/lib/containers --volume /var/tmp --volume /tmp \
            golang:1.26-bookworm \
            bash -ec 'cp -R /checkout/. /src && /src/.ci/run'
