// Autograd asks for CUDA's device guard. A CPU build has none, and a CUDA build's needs a driver.
#define final  // as the base class is in older releases
#include <c10/core/impl/DeviceGuardImplInterface.h>

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
  c10::Device getDevice() const override { return c10::Device(c10::DeviceType::CUDA, 0); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);
