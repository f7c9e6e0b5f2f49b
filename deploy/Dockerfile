# Untested: this image has never been built or run.
# From the repository's root: docker build -f deploy/Dockerfile -t burst .

FROM rust:1.94-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p burst-cli

FROM debian:bookworm-slim
COPY --from=build /source/target/release/burst /usr/local/bin/burst
# Not 65534 (nobody): unmapped users read as that id, so the server never admits it.
USER 10001:10001
ENTRYPOINT ["burst"]
