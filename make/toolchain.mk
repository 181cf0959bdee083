# Finds the compilers and the GPU, and sets the flags.

BUILD ?= build

# llm.c names a C compiler in CC; take its C++ sibling.
ifeq ($(origin CXX),default)
  ifneq ($(origin CC),default)
    CXX := $(patsubst cc,c++,$(subst clang,clang++,$(subst gcc,g++,$(CC))))
  endif
endif

# A switch that misses an enumerator is an error in every build, so that a new variant cannot be taken for an old one.
WARNINGS := -Wall -Wextra -Werror=switch -Wno-unknown-pragmas -Wno-psabi $(if $(filter 1,$(WERROR)),-Werror)
OPENMP := $(if $(filter 1,$(NO_OMP)),,$(shell $(CXX) -fopenmp -shared -x c++ -include omp.h /dev/null -o /dev/null \
    2>/dev/null && echo -fopenmp))
# No fast-math and no silent FMA contraction: results must not depend on the compiler's mood.
BASE_FLAGS := -std=c++17 -I. -pthread -ffp-contract=off $(WARNINGS) $(CPPFLAGS) $(CXXFLAGS)

ISAS := portable $(if $(filter x86_64%,$(shell $(CXX) -dumpmachine)),avx2 avx512)
ISA_FLAGS_avx2 := -mavx2 -mfma -mf16c
ISA_FLAGS_avx512 := $(ISA_FLAGS_avx2) -mavx512f

# ---- CUDA. `make NVCC=` builds as if there were none.

ifeq ($(origin NVCC),undefined)
  NVCC := $(firstword $(shell command -v nvcc) $(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc))
endif
CUDA_ROOT := $(if $(NVCC),$(abspath $(dir $(realpath $(shell command -v $(NVCC))))..))
CUDA_LIB_DIRS := $(wildcard $(CUDA_ROOT)/lib64 $(CUDA_ROOT)/targets/*/lib)
CUDA_LIBS := $(CUDA_LIB_DIRS:%=-L%) $(CUDA_LIB_DIRS:%=-Wl,-rpath,%) -lcublasLt -lcudart_static -lrt

# One or more of 75 to 120. With no GPU to ask, one of each generation from the A100 on.
NVCC_ARCHS := $(if $(NVCC),$(patsubst compute_%,%,$(shell $(NVCC) --list-gpu-arch 2>/dev/null | sort -t_ -k2 -n)))
in_order = $(shell printf '%s\n' $1 | sort -nu)
ifdef GPU_COMPUTE_CAPABILITY
  ARCHS := $(call in_order,$(subst .,,$(GPU_COMPUTE_CAPABILITY)))
  ARCH_SOURCE := from GPU_COMPUTE_CAPABILITY
else
  ARCHS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
      | grep -E '^[0-9]+\.[0-9]$$' | tr -d . | sort -nu)
  ARCH_SOURCE := the GPU in this machine
  ifeq ($(ARCHS),)
    ARCHS := 80 $(filter $(or $(NVCC_ARCHS),%),89 90 100 120)
    ARCH_SOURCE := no GPU found; set GPU_COMPUTE_CAPABILITY to choose
  endif
endif
# Hopper's own instructions need the target 90a, which came with CUDA 12.
HOPPER := $(if $(NVCC),$(if $(shell $(NVCC) --version 2>/dev/null | grep 'release 11'),90,90a),90a)
arch_target = $(if $(filter 90,$1),$(HOPPER),$1)
# Machine code runs within one generation. A driver compiles PTX for any other GPU, such as one that is newer than nvcc.
# It takes the newest that fits, and Hopper's fits no other.
MACHINE_ARCHS := $(filter $(or $(NVCC_ARCHS),%),$(ARCHS))
PTX_ARCHS := $(filter-out 90,$(if $(filter-out $(MACHINE_ARCHS),$(ARCHS)),$(filter 89,$(NVCC_ARCHS)) $(MACHINE_ARCHS),$(ARCHS)))
GENCODE := $(foreach a,$(MACHINE_ARCHS),-gencode arch=compute_$(call arch_target,$a),code=sm_$(call arch_target,$a)) \
    $(foreach a,$(sort $(firstword $(PTX_ARCHS)) $(lastword $(PTX_ARCHS))),-gencode arch=compute_$a,code=compute_$a)

# sm_75's tensor cores take only fp16. Some models overflow that, so it is used when it is asked for.
PRECISIONS := BF16 FP16 FP32
PRECISION ?= $(if $(filter 75,$(ARCHS)),FP32,BF16)
ifeq ($(filter $(PRECISIONS),$(PRECISION)),)
  $(error PRECISION=$(PRECISION): choose BF16, FP16 or FP32)
endif
CUDA := cuda-$(PRECISION)

FORCE_NVCC_O ?= 3
NVCC_FLAGS := -std=c++17 -I. -O$(FORCE_NVCC_O) $(GENCODE) --expt-relaxed-constexpr -Xcompiler -Wall,-Wextra,-Werror=switch \
    $(if $(filter 1,$(WERROR)),--Werror=all-warnings -Xcompiler=-Werror) $(NVCCFLAGS)

# Optimising kernels is most of nvcc's time, and wasted where no GPU will run them. With QUICK_NVCC=1, which takes nvcc
# 12.9, only the norm library and the lab's forward norms keep NVCC_FLAGS. All else gets these.
QUICK_NVCC_FLAGS := $(if $(filter 1,$(QUICK_NVCC)),$(filter-out -O%,$(NVCC_FLAGS)) -O0 --Ofast-compile=max,$(NVCC_FLAGS))
