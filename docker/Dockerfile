# From the repository's root: docker build --file docker/Dockerfile --tag lockstep .
# For GPUs, add --build-arg CUDA=13 and tag it lockstep:VERSION-cuda.

ARG BASE=debian:12-slim

FROM ${BASE} AS build
ARG CUDA=
ENV LOCKSTEP_FETCH_CUDA=${CUDA}
WORKDIR /source
COPY scripts/setup.sh scripts/fetch_packages.py scripts/
RUN bash -c 'source scripts/setup.sh && install_build_dependencies'
COPY CMakeLists.txt CMakePresets.json LICENSE ./
COPY cmake cmake
COPY runtime runtime
COPY service service
# Copy only the libraries that the programs load; their full packages are several times larger.
# cuDNN loads its sublibraries, cuBLAS and NVRTC's built-ins at run time.
RUN bash -c 'source scripts/setup.sh && install_build_dependencies && build release \
    && mkdir -p /staged/lib && cp -r build/bin /staged && cp -r build/lib/lockstep /staged/lib \
    && list_shared_libraries /staged/bin/* /staged/lib/lockstep/c*.so \
      | xargs cp --dereference --no-clobber --target-directory /staged/lib \
    && strip /staged/bin/* /staged/lib/lockstep/* /staged/lib/lib{stdc++,gcc_s,gomp}.* \
    && { [[ -z $LOCKSTEP_FETCH_CUDA ]] || { ls /staged/lib/lockstep/cuda.so \
      && cp --dereference --no-clobber --target-directory /staged/lib \
        build/toolchain/cuda/lib/lib{cudnn*.so.9,cublas.so.13,nvrtc-builtins.so.13.0}; }; } \
    && [[ -z $(find /staged -xtype l) ]]'

# A command job's init container copies lockstep-pod and its libraries into the user's container.
RUN mkdir /staged/lib/lockstep/pod && cd /staged/lib/lockstep/pod \
    && ln -s ../../../bin/lockstep-pod . && cp /lib64/ld-linux-x86-64.so.2 ld.so \
    && for library in $(ldd /source/build/bin/lockstep-pod | awk '$2 == "=>" { print $3 }'); do \
      name=${library##*/}; if [ -e "../../$name" ]; then ln -s "../../$name" .; else cp "$library" .; fi; \
    done

FROM ${BASE}
RUN apt-get -q update && apt-get -q install --yes --no-install-recommends fortunes openmpi-bin \
    && rm -r /var/lib/apt/lists
COPY --from=build /staged /usr/local
COPY --from=build /usr/share/datasets /usr/share/datasets
COPY --from=build /usr/share/doc/dataset-fashion-mnist/copyright /usr/share/datasets/fashion-mnist/
COPY examples /examples
RUN ldconfig && install -d --owner 65532 --group 65532 /work
# Some clusters mount the NVIDIA driver at this path; others mount it only if these variables are set.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
WORKDIR /work
ENTRYPOINT ["lockstep"]
CMD ["run", "/examples/fashion-mlp.yaml"]
