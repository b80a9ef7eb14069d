# Builds every artifact, and tries each on its own platform. A version tag also drafts a release that holds them.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15-intel, macos-15, windows-2025, windows-11-arm]
        # The first gives the abi3 wheel, which serves every Python that has a GIL.
        python: ["3.11", "3.14t"]
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: dtolnay/rust-toolchain@stable
      - if: matrix.python == '3.11'
        run: cargo test --locked --package tokendraw-core
      - uses: PyO3/maturin-action@v1
        with:
          # On Linux the build runs in a container, whose Pythons go by their versions.
          args: --release --out dist --interpreter ${{ runner.os == 'Linux' && matrix.python || 'python' }}
          manylinux: auto
      - name: Test the wheel
        run: |
          python -m pip install dist/*.whl
          python tests/installed.py
          python -m pip install pytest hypothesis scipy tqdm
          python -m pytest --quick tests/sampling/test_{noise,sample_batch}.py tests/engine/test_generate.py \
            tests/speculation/test_{drafting,verify}.py tests/test_{platforms,threads}.py
      - name: Test MLX on Apple silicon
        if: matrix.os == 'macos-15' && matrix.python == '3.11'
        run: |
          python -m pip install --constraint requirements.lock "$(echo dist/*.whl)[mlx,transformers]" gguf
          python -m pytest tests/backends/test_mlx.py tests/hosts/test_mlx_prompts.py
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}-${{ matrix.python }}
          path: dist

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: dtolnay/rust-toolchain@stable
      - run: python -m pip install dist/*.tar.gz && python tests/installed.py
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist

  crate:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: dtolnay/rust-toolchain@stable
      - run: scripts/package-crate dist
      - uses: actions/upload-artifact@v4
        with:
          name: crate
          path: dist

  c:
    strategy:
      fail-fast: false
      matrix:
        # The older the system, the more versions of glibc the library runs on.
        os: [ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - uses: dtolnay/rust-toolchain@stable
      - run: scripts/package-c dist
      - uses: actions/upload-artifact@v4
        with:
          name: c-${{ matrix.os }}
          path: dist

  draft:
    if: github.ref_type == 'tag'
    needs: [wheel, sdist, crate, c]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
