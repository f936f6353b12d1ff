ARG COMPILERS=python:3.11.13-bookworm
# With --build-arg TOOLKIT=nvidia/cuda:13.0.1-devel-ubuntu22.04, the image has the CUDA back end
# too. No stage names that image, because the classic builder pulls those that it does not use.
ARG TOOLKIT=${COMPILERS}

FROM ${TOOLKIT} AS toolkit
RUN mkdir -p /usr/local/cuda-13.0

FROM ${COMPILERS} AS build
COPY --from=toolkit /usr/local/cuda-13.0 /usr/local/cuda
ENV CUDAARCHS="75-real;80;90;100-real;120-real"
WORKDIR /src
COPY pyproject.toml constraints.txt CMakeLists.txt README.md LICENSE ./
COPY engine_core engine_core
COPY schemas schemas
COPY services services
COPY deploy/default.toml ./
# The checkout may have been made under a umask that lets nobody else read it.
RUN if [ -x /usr/local/cuda/bin/nvcc ]; then cuda=ON; else cuda=OFF; fi \
    && python -m venv /opt/bellpull \
    && /opt/bellpull/bin/pip install --no-cache-dir --constraint constraints.txt \
        --config-settings "cmake.define.BELLPULL_CUDA=$cuda" ".[zipkin]" \
    && cp default.toml /opt/bellpull \
    && chmod -R a+rX /opt/bellpull

FROM python:3.11.13-slim-bookworm
# A named volume takes its owner from the folder that it is first mounted on.
RUN useradd --uid 10001 --create-home bellpull \
    && install -d -o bellpull /models
COPY --from=build /opt/bellpull /opt/bellpull
# The CUDA runtime is linked in, and NVIDIA's container toolkit brings the driver.
ENV PATH=/opt/bellpull/bin:$PATH HF_HOME=/models XDG_CACHE_HOME=/models/.cache \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# A published port does not reach the container's loopback.
ENV BELLPULL_HOST=0.0.0.0 BELLPULL_CONFIG=/opt/bellpull/default.toml
USER 10001
EXPOSE 8080
ENTRYPOINT ["bellpull"]
CMD ["serve"]
