# `make help` lists the targets; docs/building.md explains the variables.
.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SUFFIXES:
.SECONDEXPANSION:
MAKEFLAGS += --no-builtin-rules

include make/toolchain.mk
include make/objects.mk
include make/deps.mk

# ---- The trainers and the reference test: the same sources, linked with a back end

TRAINER := $(BUILD)/host/tools/trainer_main.o
REFERENCE_TEST := $(call objects,host,test_gpt2.cu dev/reference/agreement.cpp)

train_gpt2: $(TRAINER) $(call engine,cpu)
	$(call link,$(CPU_LIBS))
test_gpt2: $(REFERENCE_TEST) $(call engine,cpu)
	$(call link,$(CPU_LIBS))

train_gpt2cu: $(TRAINER) $(call engine,$(CUDA)) $(BUILD)/cuda-choice
	$(call link,$(CUDA_LIBS))
test_gpt2cu: $(REFERENCE_TEST) $(call engine,$(CUDA)) $(BUILD)/cuda-choice
	$(call link,$(CUDA_LIBS))
profile_gpt2cu: $(BUILD)/host/tools/profile_main.o $(call engine,$(CUDA)) $(BUILD)/cuda-choice
	$(call link,$(CUDA_LIBS))

train_gpt2fp32cu: $(TRAINER) $(call engine,cuda-FP32)
	$(call link,$(CUDA_LIBS))
test_gpt2fp32cu: $(REFERENCE_TEST) $(call engine,cuda-FP32)
	$(call link,$(CUDA_LIBS))

# ---- llmx. It does the text commands itself, and hands those that run a model to llmx-cpu or llmx-cuda beside it.

FRONT := $(call objects,host,$(wildcard tools/front/*.cpp))
ENGINE_COMMANDS := $(call objects,host,$(wildcard tools/engine/*.cpp))

llmx: $(FRONT) $(SERVICES) | llmx-cpu $(ARROW_PROGRAM) $(if $(NVCC),llmx-cuda)
	$(call link)
llmx-cpu: $(ENGINE_COMMANDS) $(call engine,cpu)
	$(call link,$(CPU_LIBS))
llmx-cuda: $(ENGINE_COMMANDS) $(call engine,$(CUDA)) $(BUILD)/cuda-choice
	$(call link,$(CUDA_LIBS))

# All three read tables through this one, if Apache Arrow was found.
ARROW_RPATH = -Xlinker -rpath='$$ORIGIN/llmx-arrow.libs'
llmx-arrow: $(ARROW_OBJECT) $(SERVICES)
	@rm -rf $@.libs; $(if $(ARROW_FILES),mkdir $@.libs && ln -s $(ARROW_FILES) $@.libs)
	$(call link,$(ARROW_LIBS) $(ARROW_RPATH))

CPU_PROGRAMS := train_gpt2 test_gpt2 llmx-cpu llmx
CUDA_PROGRAMS := train_gpt2cu test_gpt2cu profile_gpt2cu train_gpt2fp32cu test_gpt2fp32cu llmx-cuda

include make/install.mk
include make/bench.mk
include make/tests.mk

.PHONY: all clean help
all: $(CPU_PROGRAMS) $(if $(NVCC),$(CUDA_PROGRAMS))

clean:
	rm -rf $(BUILD) $(CPU_PROGRAMS) $(CUDA_PROGRAMS) llmx-arrow llmx-arrow.libs

help:
	@echo 'llmx                              the llmx command, with CUDA if nvcc is found'
	@echo 'train_gpt2cu test_gpt2cu          the trainer and its reference test, for CUDA'
	@echo 'profile_gpt2cu                    a few steps on random tokens, for Nsight'
	@echo 'train_gpt2fp32cu test_gpt2fp32cu  the same in FP32'
	@echo 'train_gpt2 test_gpt2              the same for the CPU'
	@echo 'all                               all of those that this machine can build'
	@echo 'library model-library             the shared objects for C: the norms, and running models'
	@echo 'tests                             the test programs, which scripts/test.sh runs'
	@echo 'install uninstall                 under PREFIX, /usr/local by default'
	@echo 'package                           a .deb, in the build folder'
	@echo 'clean'

-include $(shell find $(BUILD) -type f -name '*.d' 2>/dev/null)
