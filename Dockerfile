# It has torch 2.14 and Transformer Engine 2.19, on x86 and on ARM. For engine=nemo, name a NeMo 2 image.
ARG FROM_IMAGE_NAME=nvcr.io/nvidia/pytorch:26.09-py3
FROM ${FROM_IMAGE_NAME}

# 1 builds on versions that no test has run.
ARG ALLOW_UNTESTED=0
COPY . /opt/llama31-bench
RUN bash /opt/llama31-bench/scripts/install_in_image.sh

# The image may be read-only, and its user may have no home.
ENV PYTHONDONTWRITEBYTECODE=1 \
    MPLCONFIGDIR=/tmp/llama31-bench/matplotlib \
    TRITON_CACHE_DIR=/tmp/llama31-bench/triton \
    TORCHINDUCTOR_CACHE_DIR=/tmp/llama31-bench/inductor
WORKDIR /workspace
CMD ["llama31-bench", "--help"]
