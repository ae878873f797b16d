# From the project's root:
#   docker build -f examples/Dockerfile -t kvroute .
#   docker run --rm kvroute demo
#   docker run -p 8000:8000 kvroute serve --proxy 0.0.0.0:8000 --worker http://ENGINE:8000
FROM debian:12-slim AS build
WORKDIR /src
COPY . .
RUN tools/package

FROM debian:12-slim
RUN --mount=from=build,source=/src/build,target=/build \
    apt-get update && \
    apt-get install -y --no-install-recommends /build/kvroute_*.deb && \
    rm -rf /var/lib/apt/lists/*
USER 65532:65532
EXPOSE 8000 8090
ENTRYPOINT ["kvroute"]
CMD ["--help"]
