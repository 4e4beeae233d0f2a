name: Newest references

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  ORT_DISABLE_TELEMETRY: "1"

jobs:
  verify:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .github/scripts/install
      - run: mkdir proposal && .github/scripts/update-references > proposal/body.md
      - run: cp .github/references.txt proposal/
      - uses: actions/upload-artifact@v4
        with:
          name: proposal
          path: proposal

  # It is a job of its own so that releases that nobody has seen run with no leave to write.
  propose:
    needs: verify
    runs-on: ubuntu-latest
    permissions:
      contents: write
      pull-requests: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          name: proposal
          path: proposal
      - run: |
          git config user.name "github-actions[bot]"
          git config user.email "41898282+github-actions[bot]@users.noreply.github.com"
          cp proposal/references.txt .github/
      - run: .github/scripts/propose-references proposal/body.md
