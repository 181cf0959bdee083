# How sources become objects. $(BUILD)/VARIANT/ mirrors the tree:
#   host                     the services and tools, which do not depend on floatX
#   model-PRECISION          the model, which depends on floatX but on no back end
#   cpu, cpu-ISA             the CPU back end; llmc/cpu/simd once per instruction set
#   cuda-PRECISION           the CUDA back end
#   emulator-PRECISION       the same CUDA sources, built by the host compiler to run on the CPU

objects = $(patsubst %,$(BUILD)/$1/%.o,$(basename $2))
precision_of = $(or $(findstring BF16,$1),$(findstring FP16,$1),FP32)
precision_flag = $(filter-out %FP32,-DENABLE_$(call precision_of,$1))
SHOW := $(if $(filter 1,$(V)),,@)
# The programs and the model library link the same objects. No other library may replace a function of ours, so calls
# are still inlined, and in a program the linker makes the accesses to variables direct again.
PIC := -fPIC -fno-semantic-interposition

# A file that changes when its text does, so that new flags rebuild what they affect. $(call stamp,NAME,TEXT)
define stamp
$(BUILD)/$1: FORCE
	@mkdir -p $$(@D); echo '$2' | cmp -s - $$@ || echo '$2' > $$@
endef
.PHONY: FORCE
$(eval $(call stamp,host-flags,$(CXX) $(BASE_FLAGS) $(OPENMP) $(PIC)))
$(eval $(call stamp,cuda-choice,$(CUDA)))

$(BUILD)/cuda-flags: FORCE
	@test -n '$(NVCC)' || { echo 'error: nvcc not found. Install the CUDA toolkit, or build train_gpt2 for the CPU' >&2; exit 1; }
	@echo 'CUDA: $(ARCHS:%=sm_%) ($(ARCH_SOURCE)), $(PRECISION)$(if $(filter 1,$(QUICK_NVCC)),; QUICK_NVCC=1 leaves most kernels unoptimised)'
	@$(if $(filter 75-FP32,$(ARCHS:%=%-$(PRECISION))),echo 'sm_75 uses its tensor cores only with PRECISION=FP16')
	@mkdir -p $(@D); echo '$(NVCC) $(QUICK_NVCC_FLAGS) $(PIC)' | cmp -s - $@ || echo '$(NVCC) $(QUICK_NVCC_FLAGS) $(PIC)' > $@

# Precompiled headers, one for each set of flags. ccache does not cache what is compiled with them, so it goes without.
ifeq ($(origin PCH),undefined)
  PCH := $(if $(findstring ccache,$(CXX) $(realpath $(shell command -v $(firstword $(CXX))))),0,1)
endif
pch_header = $(if $(and $1,$(filter 1,$(PCH))),$(BUILD)/pch-$1/precompiled.h)
# The compiler takes HEADER.gch in place of HEADER if its flags fit, and else reads the text. $(call precompile,NAME,FLAGS)
define precompile
$(BUILD)/pch-$1/precompiled.h.gch: make/precompiled.h $(BUILD)/host-flags
	@mkdir -p $$(@D); echo 'c++   pch-$1: $$<'; cp $$< $$(@D)
	$(SHOW)$$(CXX) $2 $(BASE_FLAGS) -x c++-header -c $$(basename $$@) -o $$@
endef
$(eval $(call precompile,O2,-O2 $(PIC)))
# GCC before 15 forgets a precompiled header's pragmas, with which std::string silences its false alarms.
PCH_WARNINGS := -Wno-array-bounds -Wno-stringop-overflow -Wno-stringop-overread -Wno-unknown-warning-option

# $(call host_rules,VARIANT,FLAGS,PRECOMPILED HEADER). FLAGS come first, so that their include paths win.
define host_rule
$(BUILD)/$1/%.o: %.$2 $(BUILD)/host-flags $(4:%=%.gch)
	@mkdir -p $$(@D); echo 'c++   $1: $$<'
	$(SHOW)$$(CXX) $3 $(BASE_FLAGS) $$(FILE_FLAGS) $(4:%=-include % $(PCH_WARNINGS)) -MMD -MP -x c++ -c $$< -o $$@
endef
host_rules = $(foreach e,cpp cu,$(eval $(call host_rule,$1,$e,$2,$(call pch_header,$3))))

# The recipe of an object that nvcc compiles. $(call nvcc,FLAGS)
define nvcc
@mkdir -p $(@D); echo 'nvcc  $(firstword $(subst /, ,$(@:$(BUILD)/%=%))): $<'
$(SHOW)$(NVCC) $1 $(FILE_FLAGS) -MMD -MP -MF $(@:.o=.d) -c $< -o $@
endef
$(BUILD)/cuda-BF16/%.o: %.cu $(BUILD)/cuda-flags
	$(call nvcc,$(QUICK_NVCC_FLAGS) $(PIC:%=-Xcompiler %) -DENABLE_BF16)
$(BUILD)/cuda-FP16/%.o: %.cu $(BUILD)/cuda-flags
	$(call nvcc,$(QUICK_NVCC_FLAGS) $(PIC:%=-Xcompiler %) -DENABLE_FP16)
$(BUILD)/cuda-FP32/%.o: %.cu $(BUILD)/cuda-flags
	$(call nvcc,$(QUICK_NVCC_FLAGS) $(PIC:%=-Xcompiler %))

$(call host_rules,host,-O2 $(PIC),O2)
$(foreach v,$(PRECISIONS:%=model-%),$(call host_rules,$v,-O2 $(PIC) $(call precision_flag,$v),O2))
$(call host_rules,cpu,-O2 -fPIC $(OPENMP))
$(foreach i,$(ISAS),$(call host_rules,cpu-$i,-O3 -fPIC $(OPENMP) -DLLMC_ISA=$i $(ISA_FLAGS_$i)))
CUDA_INCLUDES := $(addprefix -isystem ,$(filter-out /usr/include,$(wildcard $(CUDA_ROOT)/include $(CUDA_ROOT)/targets/*/include)))
$(foreach v,$(PRECISIONS:%=cuda-%),$(eval $(call host_rule,$v,cpp,-O2 $(PIC) $(call precision_flag,$v) $(CUDA_INCLUDES),$(call pch_header,O2))))
# The emulator runs where it is built. Without -mfma each fmaf of a kernel is a call into libm, with the same result.
EMULATOR_FLAGS := -Idev/test/emulator -O1 -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error \
    $(if $(filter avx2,$(ISAS)),$(shell grep -qsw fma /proc/cpuinfo && echo -mfma))
$(BUILD)/%/dev/test/emulator/fibers.o: FILE_FLAGS += -O2
$(foreach v,$(PRECISIONS:%=emulator-%),$(call host_rules,$v,$(EMULATOR_FLAGS) $(call precision_flag,$v)))

MODEL_SOURCES := train_gpt2.cu llmc/model/decoder.cpp
SERVICE_FOLDERS := io watch model formats text text/jinja data store infer train comm
SERVICES := $(BUILD)/host/services.a
$(SERVICES): $(call objects,host,$(filter-out $(MODEL_SOURCES) %/mpi_world.cpp %nccl.cpp, \
        $(wildcard $(SERVICE_FOLDERS:%=llmc/%/*.cpp))))
	@rm -f $@; $(AR) rcs $@ $^

# Rendering a prompt is nothing beside running it, so the template engine is built for a short compile.
$(BUILD)/host/llmc/text/jinja/%.o: FILE_FLAGS += -Og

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
$(foreach v,$(PRECISIONS:%=cuda-%),$(eval backend_$v := $(call objects,$v,$(CUDA_SOURCES))))
$(foreach v,$(PRECISIONS:%=emulator-%),$(eval backend_$v := $(call objects,$v,$(EMULATOR_SOURCES))))

# The CPU norms alone, for their library, tests and lab.
NORM_CPU_COMMON := $(call objects,cpu,llmc/cpu/isa.cpp llmc/cpu/threads.cpp llmc/cpu/norm.cpp)
NORM_CPU_KERNELS := llmc/cpu/simd/norm_forward.cpp llmc/cpu/simd/norm_backward.cpp
NORM_CPU := $(NORM_CPU_COMMON) $(foreach i,$(ISAS),$(call objects,cpu-$i,$(NORM_CPU_KERNELS)))

# The model, a back end and the services. $(call engine,VARIANT)
engine = $(call objects,model-$(call precision_of,$1),$(MODEL_SOURCES)) $(backend_$1) $(SERVICES)

# $(call link,LIBRARIES)
define link
@mkdir -p $(@D); echo 'link  $@'
$(SHOW)$(CXX) -pthread $(CXXFLAGS) $(LDFLAGS) $(filter %.o,$^) $(filter %.a,$^) -Wl,--as-needed $1 $(SERVICE_LIBS) -o $@
endef

# nodelete: worker threads outlive a dlclose. $(call link_shared,LIBRARIES)
define link_shared
@mkdir -p $(@D); echo 'link  $@'
$(SHOW)$(CXX) -shared -pthread $(CXXFLAGS) $(LDFLAGS) $(filter %.o,$^) $(filter %.a,$^) -Wl,--as-needed $1 \
    -Wl,-soname,$(@F),--version-script=bindings/c/exports.map,-z,nodelete -o $@
endef
