# Builds llama.cpp's server with and without our sampler, and compares the two.
name: llama-server

on:
  push:
    branches: [main]
  pull_request:
    paths: ["llama-server/**", "rust/c/**", "rust/core/**", "scripts/**", "tests/llama_binary/**"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  compare:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: dtolnay/rust-toolchain@stable
      - run: sudo apt-get update && sudo apt-get install -y cmake clang-tidy
      - run: scripts/test llama-server
