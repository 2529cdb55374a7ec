# The image that Megatron-Core 0.16.1 is tested on. For engine=nemo, name a NeMo 2 image.
ARG FROM_IMAGE_NAME=nvcr.io/nvidia/pytorch:25.11-py3
FROM ${FROM_IMAGE_NAME}

COPY . /opt/llama31-bench
RUN bash /opt/llama31-bench/scripts/install_in_image.sh

# The image may be read-only, and its user may have no home.
ENV PYTHONDONTWRITEBYTECODE=1 \
    MPLCONFIGDIR=/tmp/llama31-bench/matplotlib \
    TRITON_CACHE_DIR=/tmp/llama31-bench/triton \
    TORCHINDUCTOR_CACHE_DIR=/tmp/llama31-bench/inductor
WORKDIR /workspace
CMD ["llama31-bench", "--help"]
