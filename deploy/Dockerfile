# The image for job.yaml: tpu-trainer on tensorflow-tpu, with your code in /code. From a checkout:
#
#   docker build --platform=linux/amd64 -f deploy/Dockerfile --build-context code=FOLDER -t IMAGE .
#
# Leave --build-context out for a built-in recipe. See docs/cloud-tpu.md.
FROM scratch AS code

FROM python:3.11-slim-bookworm

WORKDIR /opt/src
COPY LICENSE Makefile README.md pyproject.toml ./
COPY requirements/tf220.lock requirements/
COPY deploy/install-tpu-vm.sh deploy/
COPY input input
COPY models models
COPY trainer trainer

# Your requirements come before your code, so that an edit does not install everything again.
WORKDIR /code
COPY --from=code /requirements*.txt ./
RUN touch requirements.txt && \
    PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 \
    /opt/src/deploy/install-tpu-vm.sh /opt/tpu-trainer requirements.txt
COPY --from=code / ./

ENV PATH=/opt/tpu-trainer/bin:$PATH PYTHONUNBUFFERED=1
ENTRYPOINT ["tpu-trainer"]
