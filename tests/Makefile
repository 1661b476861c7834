# Test-only builds of the C++, which are never installed.
#   emulator.so the CUDA kernels for the host
#   cpu.so      the CPU kernels, for sanitizers or with the intrinsics of avx512/
#   server      the CPU kernels as a program without libtorch, for cross-compilers
# The first two also have the kernels of example/.
# Set TORCH to torch's directory and OUT to a build directory. OPERATORS lists the files of
# csrc/ops to build; decompositions and the linear operators also need reduce_targets and
# scale_rows.
# UNITY=1 compiles each directory as one translation unit: a full build is faster, and an
# incremental one slower.
CSRC ?= ../csrc
ALL_OPERATORS = $(basename $(notdir $(wildcard $(CSRC)/ops/*.cpp)))
OPERATORS ?= $(ALL_OPERATORS)
FLAGS ?= -O1
ISA ?=

COMPILE = mkdir -p $(@D) && $(CXX) -std=c++20 -fPIC -fvisibility=hidden -ffp-contract=off -Wno-psabi \
	-fno-strict-aliasing $(FLAGS) -MMD -MP -Icuda_emulator -I$(CSRC) -isystem $(TORCH)/include -o $@ -c
# Without -Bsymbolic, standard templates bind to copies in torch's libraries, some of which use
# another allocator.
LINK = $(CXX) -shared -Wl,-Bsymbolic $(FLAGS) -o $@ $^ -L$(TORCH)/lib -ltorch_cpu

ops_FLAGS = -DTORCH_TARGET_VERSION=0x020a000000000000
cpu_FLAGS = $(ISA)
cuda_FLAGS = -x c++

OMITTED = $(foreach name,$(filter-out $(OPERATORS),$(ALL_OPERATORS)),%/$(name).cpp %/$(name).cu)
ops_SOURCES = $(wildcard $(CSRC)/ops/common/*.cpp) $(OPERATORS:%=$(CSRC)/ops/%.cpp)
cpu_SOURCES = $(filter-out $(OMITTED),$(wildcard $(CSRC)/cpu/*.cpp $(CSRC)/cpu/*/*.cpp))
cuda_SOURCES = $(filter-out $(OMITTED),$(wildcard $(CSRC)/cuda/*.cu))
objects = $(if $(UNITY),$(OUT)/$1.o,$(patsubst $(CSRC)/%,$(OUT)/%.o,$(basename $($1_SOURCES))))
example = $(OUT)/example_$1.o $(OUT)/example_ops.o
EMULATOR = $(patsubst cuda_emulator/%.cpp,$(OUT)/%.o,$(wildcard cuda_emulator/*.cpp))

$(OUT)/emulator.so: $(call objects,cuda) $(call objects,ops) $(EMULATOR) $(call example,cuda)
	$(LINK)

$(OUT)/cpu.so: $(call objects,cpu) $(call objects,ops) $(call example,cpu)
	$(LINK)

$(OUT)/server: $(call objects,cpu) $(call objects,ops) $(OUT)/server.o
	$(CXX) -static $(FLAGS) -o $@ $^

$(OUT)/ops/%.o: $(CSRC)/ops/%.cpp
	$(COMPILE) $(ops_FLAGS) $<

$(OUT)/cpu/%.o: $(CSRC)/cpu/%.cpp
	$(COMPILE) $(cpu_FLAGS) $<

$(OUT)/cuda/%.o: $(CSRC)/cuda/%.cu
	$(COMPILE) $(cuda_FLAGS) $<

$(OUT)/example_%.o: example/%.cpp
	$(COMPILE) $($*_FLAGS) $<

$(EMULATOR): $(OUT)/%.o: cuda_emulator/%.cpp
	$(COMPILE) -fcf-protection=none $<

$(OUT)/server.o: neon/server.cpp
	$(COMPILE) $(ops_FLAGS) $<

$(OUT)/ops.o $(OUT)/cpu.o $(OUT)/cuda.o: $(OUT)/%.o: $(OUT)/%.cpp
	$(COMPILE) --param=ggc-min-heapsize=1048576 $($*_FLAGS) $<

# It is rewritten only if the list of sources changes.
$(OUT)/ops.cpp $(OUT)/cpu.cpp $(OUT)/cuda.cpp: $(OUT)/%.cpp: FORCE
	mkdir -p $(@D) && printf '#include "%s"\n' $($*_SOURCES:$(CSRC)/%=%) > $@.new
	cmp -s $@.new $@ || cp $@.new $@

.PHONY: FORCE

-include $(wildcard $(OUT)/*.d $(OUT)/*/*.d $(OUT)/*/*/*.d)
