name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 90
    steps:
      - name: Install git and the CUDA compiler
        run: |
          apt-get update -q
          apt-get install -qy --no-install-recommends ca-certificates curl git
          curl -fsSLo /tmp/keyring.deb \
            https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64/cuda-keyring_1.1-1_all.deb
          dpkg -i /tmp/keyring.deb
          apt-get update -q
          apt-get install -qy --no-install-recommends cuda-nvcc-13-0 cuda-cudart-dev-13-0 cuda-nvtx-13-0
          echo /usr/local/cuda-13.0/bin >> "$GITHUB_PATH"
      - uses: actions/checkout@v4
      - run: .ci/run
