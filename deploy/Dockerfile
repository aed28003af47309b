# One image for the script and every host, so that their versions agree.
# From the repository's root:
#   docker build -f deploy/Dockerfile --target gpu -t closure-coordinator:0.1.0-gpu .
#   docker build -f deploy/Dockerfile --target ray -t closure-coordinator:0.1.0-ray .
FROM python:3.12-slim AS base
RUN useradd --uid 10001 --create-home trainer
COPY pyproject.toml README.md /src/
COPY coordinator /src/coordinator
COPY workers /src/workers
ENV PYTHONUNBUFFERED=1
WORKDIR /app

FROM base AS ray
# KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir "/src[examples]" "ray[default]==2.61.*"
COPY examples/digits.py examples/
COPY deploy/ray/train.py deploy/ray/
USER 10001

# PyTorch's wheels bring CUDA with them, and the node brings the driver.
FROM base AS gpu
# Triton compiles a small C module when it is first used, as by `torch.compile`.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir "/src[checkpoints,transformers]" cuda-bindings peft s3fs
# GKE mounts the driver here, and tells neither the loader nor the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY examples/trainer.py examples/
USER 10001
CMD ["coordinator", "worker"]
