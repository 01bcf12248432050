# Runs `gait watch` on a CPU. See docs/docker.md.
FROM python:3.14-slim AS build
WORKDIR /opt/gait
COPY . .
RUN PIP_NO_CACHE_DIR=1 scripts/setup

FROM python:3.14-slim
# The installation is editable, so it needs the source tree at the same path.
COPY --from=build /opt/gait /opt/gait
RUN useradd --create-home --uid 1000 gait && install --directory --owner gait --mode 700 /data
ENV PATH=/opt/gait/.venv/bin:$PATH GAIT_HOME=/data
USER gait
WORKDIR /data
VOLUME /data
EXPOSE 8765
HEALTHCHECK --interval=1m --start-period=5m CMD ["gait", "status"]
# Events contain names, so they are kept out of the container's log.
CMD ["sh", "-c", "exec gait watch >/dev/null"]
