# With --build-arg DEVICE=gpu, the image has the CUDA back end too.
ARG DEVICE=cpu

FROM nvidia/cuda:13.0.1-devel-ubuntu22.04 AS toolkit

FROM python:3.11.13-bookworm AS compilers-cpu

FROM compilers-cpu AS compilers-gpu
COPY --from=toolkit /usr/local/cuda-13.0 /usr/local/cuda
ENV SKBUILD_CMAKE_DEFINE=BELLPULL_CUDA=ON CUDAARCHS="75-real;80;90-real;100-real;120-real"

# hadolint ignore=DL3006
FROM compilers-${DEVICE} AS build
WORKDIR /src
COPY pyproject.toml constraints.txt CMakeLists.txt README.md LICENSE ./
COPY engine_core engine_core
COPY schemas schemas
COPY services services
RUN python -m venv /opt/bellpull \
    && /opt/bellpull/bin/pip install --no-cache-dir --constraint constraints.txt ".[zipkin]"

FROM python:3.11.13-slim-bookworm
# A named volume takes its owner from the folder that it is first mounted on.
RUN useradd --uid 10001 --create-home bellpull \
    && install -d -o bellpull /models /secrets
COPY --from=build /opt/bellpull /opt/bellpull
# The CUDA runtime is linked in, and NVIDIA's container toolkit brings the driver.
ENV PATH=/opt/bellpull/bin:$PATH HF_HOME=/models NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
EXPOSE 8080
ENTRYPOINT ["bellpull"]
CMD ["--help"]
