# How sources become objects. $(BUILD)/VARIANT/ mirrors the tree:
#   host                     services, tools and tests that do not depend on floatX
#   cpu, cpu-ISA             the CPU back end; llmc/cpu/simd once per instruction set
#   cuda-BF16, cuda-FP32     the CUDA back end
#   emulator-BF16, -FP32      the same CUDA sources, built by the host compiler to run on the CPU

objects = $(patsubst %,$(BUILD)/$1/%.o,$(basename $2))
precision_flag = $(if $(findstring BF16,$1),-DENABLE_BF16)
SHOW := $(if $(filter 1,$(V)),,@)

# A file that changes when its text does, so that new flags rebuild what they affect. $(call stamp,NAME,TEXT)
define stamp
$(BUILD)/$1: FORCE
	@mkdir -p $$(@D); echo '$2' | cmp -s - $$@ || echo '$2' > $$@
endef
.PHONY: FORCE
$(eval $(call stamp,host-flags,$(CXX) $(BASE_FLAGS) $(OPENMP)))
$(eval $(call stamp,cuda-choice,$(CUDA)))

$(BUILD)/cuda-flags: FORCE
	@test -n '$(NVCC)' || { echo 'error: nvcc not found. Install the CUDA toolkit, or build train_gpt2 for the CPU' >&2; exit 1; }
	@echo 'CUDA: $(ARCHS:%=sm_%) ($(ARCH_SOURCE)), $(PRECISION)'
	@mkdir -p $(@D); echo '$(NVCC) $(NVCC_FLAGS)' | cmp -s - $@ || echo '$(NVCC) $(NVCC_FLAGS)' > $@

# $(call host_rule,VARIANT,EXTENSION,FLAGS). FLAGS come first, so that their include paths win.
define host_rule
$(BUILD)/$1/%.o: %.$2 $(BUILD)/host-flags
	@mkdir -p $$(@D); echo 'c++   $1: $$<'
	$(SHOW)$$(CXX) $3 $(BASE_FLAGS) $$(FILE_FLAGS) -MMD -MP -x c++ -c $$< -o $$@
endef
host_rules = $(foreach e,cpp cu,$(eval $(call host_rule,$1,$e,$2)))

define cuda_rule
$(BUILD)/$1/llmc/cuda/%.o: llmc/cuda/%.cu $(BUILD)/cuda-flags
	@mkdir -p $$(@D); echo 'nvcc  $1: $$<'
	$(SHOW)$(NVCC) $(NVCC_FLAGS) $(call precision_flag,$1) $$(FILE_FLAGS) -MMD -MP -MF $$(@:.o=.d) -c $$< -o $$@
endef

$(call host_rules,host,-O2)
$(call host_rules,cpu,-O2 -fPIC $(OPENMP))
$(foreach i,$(ISAS),$(call host_rules,cpu-$i,-O3 -fPIC $(OPENMP) -DLLMC_ISA=$i $(ISA_FLAGS_$i)))
CUDA_INCLUDES := $(addprefix -isystem ,$(filter-out /usr/include,$(wildcard $(CUDA_ROOT)/include $(CUDA_ROOT)/targets/*/include)))
$(foreach v,cuda-BF16 cuda-FP32,$(eval $(call cuda_rule,$v)) \
    $(call host_rules,$v,-O2 $(call precision_flag,$v) $(CUDA_INCLUDES)))
EMULATOR_FLAGS := -Idev/test/emulator -O1 -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error
$(foreach v,emulator-BF16 emulator-FP32,$(call host_rules,$v,$(EMULATOR_FLAGS) $(call precision_flag,$v)))

# The model depends on floatX, so it is compiled once for each back end. The services are compiled once.
MODEL_SOURCES := train_gpt2.cu $(wildcard llmc/model/decoder.cpp)
SERVICE_FOLDERS := io watch model formats text data store infer train comm
SERVICES := $(BUILD)/host/services.a
$(SERVICES): $(call objects,host,$(filter-out $(MODEL_SOURCES) %/mpi_world.cpp %nccl.cpp, \
        $(wildcard $(SERVICE_FOLDERS:%=llmc/%/*.cpp))))
	@rm -f $@; $(AR) rcs $@ $^

$(BUILD)/host/llmc/watch/page.o: llmc/watch/page.html llmc/watch/page.js

$(eval $(call stamp,archs-choice,$(ARCHS)))
$(BUILD)/host/tools/front/back_ends.o: $(BUILD)/archs-choice
$(BUILD)/host/tools/front/back_ends.o: FILE_FLAGS += '-DLLMX_ARCHS=$(ARCHS:%=%,)'

CUDA_SOURCES := $(wildcard llmc/cuda/*.cu llmc/cuda/*.cpp)
# A file in dev/test/emulator takes the place of the one at the same path.
EMULATOR_OWN := $(wildcard dev/test/emulator/*.cpp dev/test/emulator/llmc/cuda/*.cpp)
EMULATOR_SOURCES := $(EMULATOR_OWN) $(foreach s,$(CUDA_SOURCES),$(if $(wildcard dev/test/emulator/$(basename $s).cpp),,$s))

backend_cpu := $(call objects,cpu,$(wildcard llmc/cpu/*.cpp)) \
    $(foreach i,$(ISAS),$(call objects,cpu-$i,$(wildcard llmc/cpu/simd/*.cpp)))
$(foreach v,cuda-BF16 cuda-FP32,$(eval backend_$v := $(call objects,$v,$(CUDA_SOURCES))))
$(foreach v,emulator-BF16 emulator-FP32,$(eval backend_$v := $(call objects,$v,$(EMULATOR_SOURCES))))

# The CPU norms alone, for their library, tests and lab.
NORM_CPU_COMMON := $(call objects,cpu,llmc/cpu/isa.cpp llmc/cpu/threads.cpp llmc/cpu/norm.cpp)
NORM_CPU_KERNELS := llmc/cpu/simd/norm_forward.cpp llmc/cpu/simd/norm_backward.cpp
NORM_CPU := $(NORM_CPU_COMMON) $(foreach i,$(ISAS),$(call objects,cpu-$i,$(NORM_CPU_KERNELS)))

# The model, a back end and the services. $(call engine,VARIANT)
engine = $(call objects,$1,$(MODEL_SOURCES)) $(backend_$1) $(SERVICES)

# $(call link,LIBRARIES)
define link
@mkdir -p $(@D); echo 'link  $@'
$(SHOW)$(CXX) -pthread $(CXXFLAGS) $(LDFLAGS) $(filter %.o,$^) $(filter %.a,$^) -Wl,--as-needed $1 $(SERVICE_LIBS) -o $@
endef

# nodelete: worker threads outlive a dlclose. $(call link_shared,LIBRARIES)
define link_shared
@mkdir -p $(@D); echo 'link  $@'
$(SHOW)$(CXX) -shared -pthread $(CXXFLAGS) $(LDFLAGS) $(filter %.o,$^) -Wl,--as-needed $1 \
    -Wl,-soname,$(@F),--version-script=bindings/c/exports.map,-z,nodelete -o $@
endef
