# Leaves out llama.cpp's `common` library, which is slow to compile and which the bindings never load.
# They force the option on, so it cannot be passed with -D. A plain variable overrides it.
set(LLAMA_BUILD_COMMON OFF)
