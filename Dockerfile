# The server. docs/operations.md says how to run it.
FROM python:3.12-slim

# The CPU kernels are compiled for the machine that runs them, so the compiler stays.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# This installs PyTorch's default build, which on Linux brings CUDA's libraries, GPU or not.
ARG EXTRAS=torch
COPY . /src
RUN pip install --no-cache-dir -c /src/constraints.txt "/src[${EXTRAS}]"

RUN useradd --create-home --uid 1000 logprobe && install -d -o logprobe /home/logprobe/.cache
USER logprobe
WORKDIR /home/logprobe
VOLUME /home/logprobe/.cache

EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", \
    "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health', timeout=10)"]
ENTRYPOINT ["logprobe", "serve", "--host", "0.0.0.0"]
