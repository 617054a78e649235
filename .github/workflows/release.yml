# Publishes the commit of a tag such as v0.2.0, once its tests have passed on every system.
name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yml
  packages:
    uses: ./.github/workflows/packages.yml

  publish:
    needs: [test, packages]
    runs-on: ubuntu-24.04
    environment: pypi # PyPI must list this workflow and environment as a trusted publisher
    permissions:
      contents: write
      id-token: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          pattern: packages-*
          merge-multiple: true
          path: dist
      - name: Check that the tag names the packages' version
        run: test -f "dist/moekit-${GITHUB_REF_NAME#v}.tar.gz"
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes dist/*
        env:
          GH_TOKEN: ${{ github.token }}
      - uses: pypa/gh-action-pypi-publish@release/v1
