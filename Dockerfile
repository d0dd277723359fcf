# Debian's, since NVIDIA's libraries need glibc. They come from the node, so the image has none.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
COPY . /source
RUN python -m venv --without-pip /opt/gpu-dra \
    && pip --python /opt/gpu-dra/bin/python install --no-cache-dir /source

FROM ${BASE}
# The base has no compiled standard library, which each start would have to make up for.
RUN python -m compileall -q -x site-packages "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /opt/gpu-dra /opt/gpu-dra
ENV PATH=/opt/gpu-dra/bin:$PATH
ENTRYPOINT ["gpu-dra"]
CMD ["run"]
