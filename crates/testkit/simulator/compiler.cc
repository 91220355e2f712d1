// Poses as NVRTC, and compiles kernels with the host's compiler into a library that driver.cc loads.
// hip_compiler.cc builds on it.

#include <dlfcn.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <string>

enum { INVALID_OPTION = 5, COMPILATION_FAILED = 6 };

struct Program {
    std::string source, log, code;
    std::map<std::string, std::string> headers;
};

static std::string take(const std::string& path) {
    std::ifstream file(path);
    unlink(path.c_str());
    return {std::istreambuf_iterator<char>(file), {}};
}

// An Entry for each `extern "C" __global__ ... NAME(`.
static std::string entries(const std::string& source) {
    std::string text;
    for (size_t at = 0; (at = source.find("\nextern \"C\" __global__", at)) != source.npos;) {
        std::string name = "BOUNDS";
        while (name == "BOUNDS" || name == "__launch_bounds__") {
            at = source.find('(', at + 1);
            const size_t start = source.rfind(' ', at) + 1;
            name = source.substr(start, at - start);
        }
        text += "extern \"C\" const Entry " + name + "_entry = entry_of<" + name + ">(" + name + ");\n";
    }
    return text;
}

static int compile(Program* program, const std::string& preamble) {
    Dl_info self;
    dladdr((void*)&take, &self);
    const std::string folder(self.dli_fname, strrchr(self.dli_fname, '/') - self.dli_fname);
    const std::string stem = folder + "/kernels-" + std::to_string(gettid());
    for (const auto& [name, text] : program->headers) {
        const std::filesystem::path path = stem + "/" + name;
        std::filesystem::create_directories(path.parent_path());
        std::ofstream(path) << text;
    }
    std::ofstream(stem + ".cc") << preamble << program->source << entries(program->source);
    // A fortified _longjmp refuses to change stacks.
    const char* const script = "c++ -std=c++17 -O1 -w -shared -fPIC -fno-gnu-unique -ffp-contract=off -fno-strict-aliasing "
                               "-U_FORTIFY_SOURCE -I \"$0\" \"$0.cc\" -o \"$0.so\" 2>\"$0.log\"";
    const char* const arguments[] = {"sh", "-c", script, stem.c_str(), nullptr};
    int child, status = 1;
    if (posix_spawnp(&child, "sh", nullptr, nullptr, (char**)arguments, environ) == 0) waitpid(child, &status, 0);
    take(stem + ".cc"), std::filesystem::remove_all(stem);
    program->log = take(stem + ".log"), program->code = take(stem + ".so");
    return status ? COMPILATION_FAILED : 0;
}

// As if it were older than the newest GPUs.
static const int ARCHITECTURES[] = {70, 75, 80, 90};

extern "C" {

int nvrtcCreateProgram(Program** program, const char* source, const char*, int count, const char** texts, const char** names) {
    *program = new Program{source, {}, {}, {}};
    for (int i = 0; i < count; i++) (*program)->headers[names[i]] = texts[i];
    return 0;
}

// rocSHMEM's headers have no section for the simulator, so they take the one for AMD, with short waves.
int nvrtcCompileProgram(Program* program, int, const char**) {
    return compile(program, program->headers.empty() ? "#include \"threads.h\"\n" : "#define SIMULATED_LANES 16\n#include \"waves.h\"\n");
}

int nvrtcGetNumSupportedArchs(int* count) { return *count = std::size(ARCHITECTURES), 0; }
int nvrtcGetSupportedArchs(int* list) { return memcpy(list, ARCHITECTURES, sizeof ARCHITECTURES), 0; }
int nvrtcGetProgramLogSize(Program* program, size_t* size) { return *size = program->log.size(), 0; }
int nvrtcGetProgramLog(Program* program, char* to) { return program->log.copy(to, program->log.npos), 0; }
int nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->code.size(), 0; }
int nvrtcGetCUBIN(Program* program, char* to) { return program->code.copy(to, program->code.npos), 0; }
int nvrtcDestroyProgram(Program** program) { return delete *program, 0; }
}
