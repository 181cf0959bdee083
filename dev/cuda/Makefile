# The kernel lab. Every .cu file here is a program: `make layernorm_forward && ./layernorm_forward 8`.
# README.md explains it. GPU_COMPUTE_CAPABILITY and NVCC are as in the main build.
.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SUFFIXES:
.SECONDARY:

ROOT := ../..
include $(ROOT)/make/toolchain.mk
ifeq ($(NVCC),)
  $(error nvcc not found. The lab needs the CUDA toolkit; dev/cpu is the lab for the CPU)
endif

OBJECTS := $(ROOT)/build/lab-$(subst $() ,-,$(ARCHS))$(if $(filter 1,$(QUICK_NVCC)),-quick)
objects = $(patsubst %,$(OBJECTS)/%.o,$(basename $1))

PROGRAMS := $(basename $(wildcard *.cu))
HARNESS := $(call objects,$(addprefix dev/cuda/,$(wildcard harness/*.cu harness/*.cpp)) \
    llmc/io/command_line.cpp llmc/io/file.cpp)

.PHONY: all clean FORCE
all: $(PROGRAMS)

$(PROGRAMS): %: $(OBJECTS)/dev/cuda/%.o $(HARNESS) $(ROOT)/build/lab-choice
	$(CXX) -pthread $(LDFLAGS) $(filter %.o,$^) -Wl,--as-needed $(CUDA_LIBS) -ldl -o $@
# This changes with the folder of objects, so that a program linked from another folder's is linked again.
$(ROOT)/build/lab-choice: FORCE
	@mkdir -p $(@D); echo '$(OBJECTS)' | cmp -s - $@ || echo '$(OBJECTS)' > $@

$(filter %norm_forward %norm_backward fused_residual_forward,$(PROGRAMS)): $(call objects,dev/cuda/norm/entries.cu dev/cuda/norm/shipped.cu)
attention: $(call objects,dev/test/ops/attention_reference.cpp llmc/cuda/tensor_map.cpp)
matmul: $(call objects,$(addprefix llmc/cuda/,cublas.cpp device.cpp profile.cu tensor_map.cpp))

# Entries take their precision from a flag. ENABLE_BF16 is for those that use the trainer's floatX instead.
# The shipped norms go without it, which leaves out their FP8 kernels.
$(OBJECTS)/dev/cuda/norm/shipped.o: override PRECISION := FP32
# CI reads the machine code of the forward norms, so QUICK_NVCC spares those.
flags = $(if $(filter %norm_forward.o %residual_forward.o,$@),$(NVCC_FLAGS),$(QUICK_NVCC_FLAGS))
define compile
@mkdir -p $(@D)
$(NVCC) $(flags) -I$(ROOT) $(if $(filter BF16,$(PRECISION)),-DENABLE_BF16) -MMD -MP -MF $(@:.o=.d) -c $< -o $@
endef
$(OBJECTS)/%.o: $(ROOT)/%.cu
	$(compile)
$(OBJECTS)/%.o: $(ROOT)/%.cpp
	$(compile)

clean:
	rm -rf $(ROOT)/build/lab-* $(PROGRAMS)

-include $(shell find $(OBJECTS) -name '*.d' 2>/dev/null)
