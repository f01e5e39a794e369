// Loading a cubin loads the host build of its source instead, and a launch runs that in the engine.
// A cubin from Triton has no such build: its source runs in Triton's interpreter.
#include <dlfcn.h>
#include <elf.h>
#include <string.h>
#include <unistd.h>

#include "driver.h"
#include "engine.h"

namespace driver {

constexpr size_t MAX_LOGGED_LAUNCHES = 10000, MAX_SHARED_BYTES = 48 << 10, MAX_AMD_SHARED_BYTES = 64 << 10;
constexpr double MS_PER_LAUNCH = 2e-3, MS_PER_THREAD = 1e-6;
constexpr long UNMAPPED_ADDRESS = 1l << 62;

struct Module : Resource {
    void* library = nullptr;
    const simt::Program* program;
    std::shared_ptr<TritonKernel> triton;
    simt::Kernel triton_entries[2] = {};  // As a program lists its kernels.
    bool is_for_amd;
    ~Module() {
        if (library) dlclose(library);
    }
};

struct Function : Resource {
    CUmodule module;
    const simt::Kernel* kernel;
    size_t most_shared_bytes;
};

static bool runs_on(const Elf64_Ehdr& cubin, const Device& device, bool is_specific) {
    int architecture = (cubin.e_ident[EI_ABIVERSION] >= 8 ? cubin.e_flags >> 8 : cubin.e_flags) & 0xff;
    bool is_orin = architecture == 87 || (device.major == 8 && device.minor == 7);
    if (is_specific || is_orin) return architecture == 10 * device.major + device.minor;
    return architecture / 10 == device.major && architecture % 10 <= device.minor;
}

// A cubin ends with one of its two tables.
static size_t size_of(const Elf64_Ehdr& cubin) {
    return std::max(cubin.e_phoff + cubin.e_phnum * cubin.e_phentsize,
                    cubin.e_shoff + cubin.e_shnum * cubin.e_shentsize);
}

// The assembler of CUDA 13 names its release in a note.
static bool is_too_new(const Elf64_Ehdr& cubin) {
    return driver_version() < 13000 && std::string_view((const char*)&cubin, size_of(cubin)).find("release 13.") != -1;
}

// The size and CRC-32, as `register` spells them.
static std::string name_of(const Elf64_Ehdr& cubin) {
    size_t size = size_of(cubin);
    unsigned crc = ~0u;
    for (size_t at = 0; at < size; at++) {
        crc ^= ((const unsigned char*)&cubin)[at];
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
    }
    return std::to_string(size) + "-" + std::to_string(~crc);
}

static std::string stem_of(const std::string& name) {
    const char* folder = getenv("EMULATOR_FOLDER");
    require(folder != nullptr, CUDA_ERROR_FILE_NOT_FOUND);
    return folder + ("/kernels/" + name);
}

static void* open_host_build(const std::string& name) {
    std::string stem = stem_of(name);
    require(access((stem + ".cpp").c_str(), F_OK) == 0, CUDA_ERROR_INVALID_IMAGE);  // Damaged, or never registered.
    if (access((stem + ".so").c_str(), F_OK) != 0) system(("\"$EMULATOR_FOLDER\"/build-kernel " + name).c_str());
    void* library = dlopen((stem + ".so").c_str(), RTLD_NOW);
    if (!library) fprintf(stderr, "emulator: %s\n", dlerror());
    require(library != nullptr, CUDA_ERROR_SHARED_OBJECT_INIT_FAILED);
    return library;
}

static void load_module(CUmodule* handle, const void* image) {
    auto module = std::make_shared<Module>();
    require(image != nullptr);
    auto& cubin = *(const Elf64_Ehdr*)image;
    require(strncmp((const char*)image, ELFMAG, SELFMAG) == 0, CUDA_ERROR_INVALID_IMAGE);
    std::string name = name_of(cubin);
    auto triton = module->triton = read_triton_kernel(stem_of(name));
    module->is_for_amd = cubin.e_machine == EM_AMDGPU;
    if (!module->is_for_amd) {  // The stand-in for HIP has checked its own.
        require(runs_on(cubin, device_at(module->device), triton && triton->is_specific), CUDA_ERROR_NO_BINARY_FOR_GPU);
        require(!is_too_new(cubin), CUDA_ERROR_INVALID_IMAGE);
    }
    if (triton) {
        module->triton_entries[0] = {triton->name.c_str(), unsigned(triton->threads), triton->parameters.c_str()};
    } else {
        module->library = open_host_build(name);
        module->program = (const simt::Program*)dlsym(module->library, "simt_program");
    }
    publish(handle, module);
}

static std::vector<long> read_arguments(size_t count, void** pointers, void** extra) {
    require(!pointers || !extra);
    std::vector<long> arguments(count);
    if (pointers) {
        for (size_t at = 0; at < count; at++) memcpy(&arguments[at], pointers[at], sizeof(long));
        return arguments;
    }
    const void* buffer = nullptr;
    size_t bytes = 0;
    for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
        require(extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER || extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE);
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = extra[1];
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) bytes = *(size_t*)extra[1];
    }
    require(bytes == count * sizeof(long) && (buffer || count == 0));
    memcpy(arguments.data(), buffer, bytes);
    return arguments;
}

static std::string spell(simt::Index index) {
    return std::to_string(index.x) + "," + std::to_string(index.y) + "," + std::to_string(index.z);
}

// The error code says little, so the cause goes to stderr, which pytest shows beside a failure.
static void report(simt::Fault fault, const simt::Kernel& kernel) {
    auto fail = [&](const char* cause, CUresult error) {
        fprintf(stderr, "emulator: %s, block %s, thread %s: %s\n", kernel.name, spell(simt::block_index).c_str(),
                spell(simt::thread_index).c_str(), cause);
        throw error;
    };
    if (fault == simt::Fault::bad_address) fail("an access outside device memory", CUDA_ERROR_ILLEGAL_ADDRESS);
    if (fault == simt::Fault::divergence) fail("threads disagree on a barrier or shuffle", CUDA_ERROR_LAUNCH_FAILED);
    if (fault == simt::Fault::trap)
        fail("a misaligned access, array overrun, signed overflow or division by zero", CUDA_ERROR_ILLEGAL_INSTRUCTION);
}

static void run_kernel(const Function& function, simt::Index grid, simt::Index block, std::vector<long> arguments) {
    auto module = resolve<Module>(function.module);  // A graph may have outlived it.
    auto& kernel = *function.kernel;
    clock_ms += MS_PER_LAUNCH + MS_PER_THREAD * volume(grid) * volume(block);
    if (module->triton) return interpret(*module->triton, function.device, grid, arguments);
    // Host memory, or another device's, must fault if the kernel touches it.
    for (size_t at = 0; at < arguments.size(); at++)
        if (kernel.parameters[at] == 'p' && arguments[at] && !reachable(function.device, arguments[at], 0))
            arguments[at] = UNMAPPED_ADDRESS;

    auto fault = simt::run_grid(*module->program, kernel, grid, block, arguments.data());

    bool strayed = false;
    for (size_t at = 0; at < arguments.size(); at++) {
        if (kernel.parameters[at] != 'p' || !slack_was_written(arguments[at])) continue;
        fprintf(stderr, "emulator: %s wrote just outside the allocation of argument %zu\n", kernel.name, at);
        strayed = true;
    }
    report(fault, kernel);
    require(!strayed, CUDA_ERROR_ILLEGAL_ADDRESS);
}

// A GPU refuses another block size. With too little shared memory it would launch the kernel, which then faults.
static void check_launch(const TritonKernel& kernel, simt::Index block, size_t shared_bytes) {
    bool is_right = block.x == kernel.threads && volume(block) == kernel.threads && shared_bytes >= kernel.shared_bytes;
    if (!is_right)
        fprintf(stderr, "emulator: %s needs %zu threads and %zu bytes of shared memory, and got %s and %zu\n",
                kernel.name.c_str(), kernel.threads, kernel.shared_bytes, spell(block).c_str(), shared_bytes);
    require(is_right);
}

static bool fits(simt::Index size, simt::Index limit) {
    return size.x && size.y && size.z && size.x <= limit.x && size.y <= limit.y && size.z <= limit.z;
}

Work kernel_work(CUfunction handle, simt::Index grid, simt::Index block, unsigned shared_bytes, void** pointers,
                 void** extra) {
    auto function = resolve_in_context<Function>(handle);
    auto triton = resolve<Module>(function->module)->triton;
    auto& kernel = *function->kernel;
    require(fits(grid, {0x7fffffff, 65535, 65535}) && fits(block, {1024, 1024, 64}));
    if (triton) check_launch(*triton, block, shared_bytes);
    require(volume(block) <= std::min(kernel.max_threads, simt::MAX_THREADS));
    require(shared_bytes <= function->most_shared_bytes);
    auto arguments = read_arguments(strlen(kernel.parameters), pointers, extra);
    return [=] { run_kernel(*function, grid, block, arguments); };
}

}  // namespace driver

using namespace driver;

CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
    return call(__func__, [&] { load_module(handle, image); });
}

CUresult cuModuleLoadDataEx(CUmodule* handle, const void* image, unsigned count, CUjit_option* options, void** values) {
    for (unsigned at = 0; at < count; at++)  // The sizes of the logs come back as the lengths of their text.
        if (options[at] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES || options[at] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
            values[at] = nullptr;
    return call(__func__, [&] { load_module(handle, image); });
}

CUresult cuModuleUnload(CUmodule handle) {
    return call(__func__, [&] {
        resolve_in_context<Module>(handle);
        destroy<Module>(handle);  // Without waiting, so a launch that is still queued will fail.
    });
}

CUresult cuModuleGetFunction(CUfunction* handle, CUmodule module, const char* name) {
    return call(__func__, [&] {
        auto loaded = resolve_in_context<Module>(module);
        auto kernel = loaded->triton ? loaded->triton_entries : loaded->program->kernels;
        while (kernel->name && strcmp(kernel->name, name) != 0) kernel++;
        require(kernel->name != nullptr, CUDA_ERROR_NOT_FOUND);
        auto function = std::make_shared<Function>();
        function->module = module;
        function->kernel = kernel;
        function->most_shared_bytes = loaded->is_for_amd ? MAX_AMD_SHARED_BYTES : MAX_SHARED_BYTES;
        publish(handle, function);
    });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
    return call(__func__, [&] {
        auto function = resolve_in_context<Function>(handle);
        require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_NOT_SUPPORTED);
        require(size_t(value) <= device_at(function->device).most_shared_bytes());
        function->most_shared_bytes = value;
    });
}

// PyCUDA calls this before a launch, which then states the shape again.
CUresult cuFuncSetBlockShape(CUfunction handle, int, int, int) {
    return call(__func__, [&] { resolve_in_context<Function>(handle); });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** pointers,
                        void** extra) {
    return call(__func__, [&] {
        simt::Index grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
        enqueue(stream, kernel_work(handle, grid, block, shared_bytes, pointers, extra), true);

        auto& kernel = *resolve<Function>(handle)->kernel;
        std::string shape = spell(grid) + " " + spell(block);
        launch_log.push_back(kernel.name + (" " + shape + " " + std::to_string((size_t)stream)));
        if (launch_log.size() > MAX_LOGGED_LAUNCHES) launch_log.pop_front();
    });
}
