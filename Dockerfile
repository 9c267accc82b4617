# For GPUs:  docker build -t lockstep .
# For CPUs:  docker build -t lockstep --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu .
#
# PyTorch's wheels bring CUDA 13, NCCL and Triton. The node brings the driver, 580 or later.

FROM python:3.12-bookworm AS build
WORKDIR /source
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .


FROM python:3.12-slim-bookworm

# Triton compiles its launchers at run time, and NCCL looks for RDMA through the verbs library.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc ibverbs-providers libc6-dev \
    && rm -rf /var/lib/apt/lists/*

ARG TORCH_INDEX=https://pypi.org/simple
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0
# The chart names this version of Ray.
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl "ray==2.61.*"

RUN useradd --create-home --uid 1000 lockstep
USER 1000
WORKDIR /home/lockstep
# A volume on .cache takes this owner. Without the file, Ray asks the cloud's metadata service.
RUN mkdir .cache && echo '{}' > ray_bootstrap_config.yaml
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and tells neither the loader nor the shell.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin

EXPOSE 8000
ENTRYPOINT ["lockstep"]
CMD ["doctor"]
