# On a version tag: static binaries and images for both architectures, the chart and an SBOM, as a release.
name: release
on:
  push:
    tags: ["v*"]
permissions: {}
env:
  TAG: ${{ github.ref_name }}
  REGISTRY: ${{ vars.REGISTRY }}
jobs:
  build:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    permissions: {contents: read}
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: rustup default stable && rustup update stable
      - uses: mamba-org/setup-micromamba@v2
      - run: cargo test --locked
      - run: |
          sudo apt-get update -qq && sudo apt-get install -qq buildah nghttp2-client
          mkdir dist
          export FAILOPEN_CLI="$PWD/dist/failopen-linux-$ARCH"
          cp "$(deploy/build-binary)" "$FAILOPEN_CLI"
          FAILOPEN_BIN=$(deploy/build-binary --image --pgo)
          export FAILOPEN_BIN
          cargo test --locked --test proxy
          deploy/build-image "failopen:$ARCH"
          buildah push "failopen:$ARCH" "oci-archive:dist/image-$ARCH.tar"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: dist
  macos:
    runs-on: macos-15
    permissions: {contents: read}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: rustup default stable && rustup update stable
      - run: cargo run --locked -- test deploy/recipes/fragile-fields.test.yaml
  publish:
    needs: [build, macos]
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/download-artifact@v4
        with: {merge-multiple: true, path: dist}
      - uses: mamba-org/setup-micromamba@v2
      - run: deploy/package-release "${TAG#v}" dist
      - name: Push the image and the chart, if the repository variable REGISTRY names a registry
        if: env.REGISTRY != ''
        env:
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
          LOGIN: ${{ vars.REGISTRY_USER || github.actor }}
        run: |
          buildah login --username "$LOGIN" --password-stdin "$REGISTRY" <<<"$PASSWORD"
          buildah manifest create failopen
          for archive in dist/image-*.tar; do buildah manifest add failopen "oci-archive:$archive"; done
          buildah manifest push --all failopen "docker://$REGISTRY/${GH_REPO,,}:$TAG"
          helm registry login --username "$LOGIN" --password-stdin "$REGISTRY" <<<"$PASSWORD"
          helm push dist/failopen-*.tgz "oci://$REGISTRY/${GITHUB_REPOSITORY_OWNER,,}/charts"
      - run: gh release create "$TAG" --generate-notes dist/*
