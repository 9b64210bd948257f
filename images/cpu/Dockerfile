# torch on the CPU, for gloo. docs/images.md explains the arguments.
ARG BASE_REGISTRY=""
ARG PYTHON=3.11
FROM ${BASE_REGISTRY}library/python:${PYTHON}-slim AS base

# Mirror settings, wheels and credentials stay in this stage, which is no part of the image.
FROM base AS packages
ARG PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_TRUSTED_HOST PIP_NO_INDEX PIP_FIND_LINKS PIP_CERT
ARG TORCH=""
ARG PACKAGES=""
WORKDIR /context
COPY . .
# pip prefers a +cpu build where an index or the wheels offer one. The CUDA build works too, but is large.
RUN python3 -m venv /venv \
    && /venv/bin/pip install --no-cache-dir "torch${TORCH:+==$TORCH}" numpy pytest $PACKAGES

FROM base
COPY --from=packages /venv /venv
ENV PATH=/venv/bin:$PATH
