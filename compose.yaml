# See docs/docker.md.
services:
  gait:
    build: .
    restart: unless-stopped
    stop_grace_period: 30s # for open tracks to be stored and delivered
    environment:
      GAIT_CONFIG: /config/gait.toml
    env_file:
      - path: .env # the values of the configuration's ${NAME} variables
        required: false
    volumes:
      - data:/data
      - ./config:/config # a directory, because saving zones replaces the file
    ports:
      - 127.0.0.1:8765:8765

volumes:
  data:
