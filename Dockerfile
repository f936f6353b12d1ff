FROM python:3.11.13-bookworm AS build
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
ENV PATH=/opt/bellpull/bin:$PATH HF_HOME=/models
USER 10001
EXPOSE 8080
ENTRYPOINT ["bellpull"]
CMD ["--help"]
