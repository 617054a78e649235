name: Debian
description: Gives a bare Debian 12 container what the Makefile cannot install by itself
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        apt-get update -qq
        apt-get install -qq -y bzip2 ca-certificates git make python3 python3-venv
        git config --global --add safe.directory "$GITHUB_WORKSPACE"
    - uses: mamba-org/setup-micromamba@v2
      with:
        micromamba-binary-path: /usr/local/bin/micromamba
        init-shell: none
    # Only nvcc goes on the path, or conda's compilers would come before Debian's.
    - shell: bash
      run: |
        micromamba create --quiet --yes --prefix /opt/cuda -c conda-forge cuda-nvcc-tools=13.0 \
            cuda-nvcc-dev_linux-64=13.0 cuda-nvvm-impl=13.0 cuda-cudart-dev=13.0 cuda-cccl=13.0
        printf '#!/bin/sh\nexec /opt/cuda/bin/nvcc "$@"\n' >/usr/local/bin/nvcc
        chmod +x /usr/local/bin/nvcc
