services:
  conan:
    image: conan-engine:gpu
    build:
      args:
        EXTRAS: gpu
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
