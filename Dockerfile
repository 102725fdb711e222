FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY library library
COPY core core
COPY migrations migrations
COPY dispatcher dispatcher
COPY service service
RUN python -m venv /opt/oncebox && /opt/oncebox/bin/pip install --no-cache-dir .

FROM python:3.12-slim
COPY --from=build /opt/oncebox /opt/oncebox
ENV PATH=/opt/oncebox/bin:$PATH ONCEBOX_HOST=0.0.0.0 ONCEBOX_STATE_DIR=/var/lib/oncebox
RUN install --directory --owner 10001 --group 10001 /var/lib/oncebox
# Modules for `python:` senders and facts go here, in an image built on this one.
WORKDIR /app
USER 10001:10001
EXPOSE 8477
ENTRYPOINT ["oncebox"]
CMD ["serve"]
