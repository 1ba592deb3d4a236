// A build of torch for the CPU has no device guard for CUDA, and autograd asks for one.
#include <c10/core/impl/DeviceGuardImplInterface.h>

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
  c10::Device getDevice() const override { return c10::Device(c10::DeviceType::CUDA, 0); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);
