# The norm library: its two shared objects, the Python package that carries them, and the C test program.

LIBRARY_CPU := $(BUILD)/lib/libllmx_cpu.so
LIBRARY_CUDA := $(BUILD)/lib/libllmx_cuda.so
LIBRARIES := $(LIBRARY_CPU) $(if $(NVCC),$(LIBRARY_CUDA))
PYTHON_PACKAGE ?= bindings/python/llmx

# nodelete: worker threads outlive a dlclose. $(call link_shared,LIBRARIES)
define link_shared
@mkdir -p $(@D); echo 'link  $@'
$(SHOW)$(CXX) -shared -pthread $(CXXFLAGS) $(LDFLAGS) $(filter %.o,$^) -Wl,--as-needed $1 \
    -Wl,-soname,$(@F),--version-script=bindings/c/exports.map,-z,nodelete -o $@
endef

$(LIBRARY_CPU): $(BUILD)/cpu/bindings/c/cpu.o $$(NORM_CPU) bindings/c/exports.map
	$(call link_shared,$(OPENMP))

$(BUILD)/library/cuda.o: bindings/c/cuda.cu $(BUILD)/cuda-flags
	@mkdir -p $(@D); echo 'nvcc  library: $<'
	$(SHOW)$(NVCC) $(NVCC_FLAGS) -Xcompiler -fPIC --threads 0 -MMD -MP -MF $(@:.o=.d) -c $< -o $@
$(LIBRARY_CUDA): $(BUILD)/library/cuda.o bindings/c/exports.map
	$(call link_shared,$(CUDA_LIB_DIRS:%=-L%) -lcudart_static -lrt -ldl)

.PHONY: library python
library: $(LIBRARIES)

# Makes the package importable where it lies. setup.py points PYTHON_PACKAGE into the wheel.
python: $(LIBRARIES)
	@rm -f '$(PYTHON_PACKAGE)'/libllmx_*.so; install -t '$(PYTHON_PACKAGE)' $^

$(BUILD)/tests/norm-library: dev/test/norm/library_test.c bindings/c/llmx_norm.h $(LIBRARY_CPU)
	@mkdir -p $(@D); echo 'cc    $<'
	$(SHOW)$(CC) -std=c99 -pedantic $(WARNINGS) $(CXXFLAGS) $(LDFLAGS) -I. $< $(LIBRARY_CPU) -Wl,-rpath,'$$ORIGIN/../lib' -lm -o $@
HOST_TESTS += $(BUILD)/tests/norm-library
tests: python
