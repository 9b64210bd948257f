# torch on NVIDIA GPUs, for NCCL. torch's wheels bring CUDA, and the host brings the driver.
# docs/images.md explains the arguments.
ARG BASE_REGISTRY=""
ARG PYTHON=3.11
# Not the slim base: torch.compile needs a C compiler.
FROM ${BASE_REGISTRY}library/python:${PYTHON} AS base

# Mirror settings, wheels and credentials stay in this stage, which is no part of the image.
FROM base AS packages
ARG PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_TRUSTED_HOST PIP_NO_INDEX PIP_FIND_LINKS PIP_CERT
ARG TORCH=""
# A build such as cu126. Without it, the one that the index has by default.
ARG CUDA=""
ARG PACKAGES=""
WORKDIR /context
COPY . .
RUN python3 -m venv /venv \
    && /venv/bin/pip install --no-cache-dir "torch${TORCH:+==$TORCH${CUDA:++$CUDA}}" numpy pytest $PACKAGES \
    && /venv/bin/python -c "import sys, torch; torch.version.cuda or sys.exit('This torch has no CUDA. Set the argument CUDA.')"

FROM base
COPY --from=packages /venv /venv
ENV PATH=/venv/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
