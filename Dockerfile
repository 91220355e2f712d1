# docker build -t allfold . && docker run --rm allfold
#
# For GPUs, choose a base with the vendor's libraries: --build-arg BASE=nvidia/cuda:12.9.1-runtime-ubuntu24.04
ARG BASE=debian:bookworm-slim

FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo xtask install --prefix /opt/allfold

FROM $BASE
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libucx0 libpmix2 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/allfold /usr/local
CMD ["allfold", "check"]
