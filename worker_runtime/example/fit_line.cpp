// Fits y = 3x + 1 by gradient descent. Each rank sees only its own points.

#include <array>
#include <cmath>
#include <cstdio>
#include <ddprun/ddprun.hpp>

int main() {
  return ddprun::run_worker([](ddprun::Context& context) {
    context.connect();
    ddprun::Gradients gradients(context, {2});
    std::array<float, 2> line{};  // slope and intercept

    for (int step = 0; step < 200; ++step) {
      // A CUDA program would launch its kernels on context.device().stream() instead.
      std::array<float, 2> own{};
      for (int point = 0; point < 64; ++point) {
        const float x = std::sin(static_cast<float>(64 * context.rank() + point));
        const float error = line[0] * x + line[1] - (3 * x + 1);
        own = {own[0] + error * x / 64, own[1] + error / 64};
      }
      context.device().upload(gradients.data(0), own.data(), sizeof(own));
      gradients.ready(0);
      gradients.finish();

      const std::vector<float> mean = gradients.all().download();
      line = {line[0] - mean[0], line[1] - mean[1]};
    }
    if (context.rank() == 0) std::printf("y = %.2fx + %.2f\n", line[0], line[1]);
  });
}
