# One image for the coordinator and every host, so that their versions agree.
# From the repository's root:
#   docker build -f deploy/Dockerfile -t closure-coordinator:0.1.0 .
#   docker build -f deploy/Dockerfile -t closure-coordinator:0.1.0-ray --build-arg ALSO='ray[default]==2.61.*' .
FROM python:3.12-slim

# KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home trainer

ARG ALSO=""
COPY pyproject.toml README.md /src/
COPY coordinator /src/coordinator
COPY workers /src/workers
RUN pip install --no-cache-dir "/src[examples]" $ALSO

WORKDIR /app
COPY examples/digits.py examples/
COPY deploy/train.py deploy/
ENV PYTHONUNBUFFERED=1
USER 10001
CMD ["coordinator", "worker"]
