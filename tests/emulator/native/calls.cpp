// The way into the driver: the lock, look-up by name, error names, and what tests may ask.
#include <dlfcn.h>

#include <mutex>

#include "driver.h"
#include "engine.h"

namespace driver {

static std::mutex api_lock;
static std::map<std::string, long> call_counts;

CUresult call(const char* name, const std::function<void()>& body) {
    std::lock_guard guard(api_lock);
    std::string versioned = name;
    call_counts[versioned.substr(0, versioned.find('_'))]++;
    try {
        body();
        return CUDA_SUCCESS;
    } catch (CUresult error) {
        return error;
    }
}

int driver_version() {
    const char* older = getenv("EMULATED_DRIVER");
    return older ? atoi(older) : CUDA_VERSION;
}

}  // namespace driver

using namespace driver;

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
    static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = version >= 12030 ? dlsym(self, (std::string(name) + "_v3").c_str()) : nullptr;
    if (!*function) *function = dlsym(self, (std::string(name) + "_v2").c_str());
    if (!*function) *function = dlsym(self, name);
    if (version >= 13000) *function = nullptr;  // CUDA 13 gave some names second signatures, which we lack.
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
    *version = driver_version();
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
    static const std::map<CUresult, const char*> names = {
#include "error_names.inc"
    };
    *name = names.count(error) ? names.at(error) : nullptr;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }

extern "C" long emulator_calls(const char* name) {
    std::lock_guard guard(api_lock);
    return call_counts[name];
}

extern "C" const char* emulator_launches() {
    std::lock_guard guard(api_lock);
    static thread_local std::string lines;
    lines.clear();
    for (auto& line : launch_log) lines += line + "\n";
    return lines.c_str();
}

extern "C" void emulator_reset() {
    std::lock_guard guard(api_lock);
    for (auto& stream : streams) {
        stream->finished += stream->pending.size();
        stream->pending.clear();
        stream->capture.reset();
    }
    sticky_error = CUDA_SUCCESS;
    launch_log.clear();
    simt::restart_order();
}
