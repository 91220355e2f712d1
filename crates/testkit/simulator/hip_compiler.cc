// Poses as hipRTC. Kernels take their sections for AMD, and run in waves of 64 lanes.

#include <set>

#include "compiler.cc"

extern "C" {

int hiprtcCreateProgram(Program** program, const char* source, const char* name, int count, const char** texts, const char** names) {
    return nvrtcCreateProgram(program, source, name, count, texts, names);
}

// hipRTC hands its options to clang. These are the ones that the real one is known to take.
int hiprtcCompileProgram(Program* program, int count, const char** options) {
    const std::set<std::string> known{"-std=c++17", "-O3", "-ffp-contract=off", "-fno-gpu-flush-denormals-to-zero"};
    const std::string flag = "--offload-arch=";
    std::string architecture;
    for (const std::string& option : std::set<std::string>(options, options + count)) {
        if (option.rfind(flag, 0) == 0) {
            architecture = option.substr(flag.size());
        } else if (!known.count(option)) {
            program->log = "unknown argument: " + option;
            return COMPILATION_FAILED;
        }
    }
    const std::string stamp = "extern \"C\" const char simulated_architecture[] = \"" + architecture + "\";\n";
    return compile(program, "#define SIMULATED_LANES 64\n#include \"waves.h\"\n" + stamp);
}

int hiprtcGetProgramLogSize(Program* program, size_t* size) { return nvrtcGetProgramLogSize(program, size); }
int hiprtcGetProgramLog(Program* program, char* to) { return nvrtcGetProgramLog(program, to); }
int hiprtcGetCodeSize(Program* program, size_t* size) { return nvrtcGetCUBINSize(program, size); }
int hiprtcGetCode(Program* program, char* to) { return nvrtcGetCUBIN(program, to); }
int hiprtcDestroyProgram(Program** program) { return nvrtcDestroyProgram(program); }
}
