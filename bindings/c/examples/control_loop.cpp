// A 500 Hz control loop that never acts on a stale answer, and outlives a restart of its server.
//
//     burst serve policy=policy.onnx --socket SOCKET &
//     control_loop SOCKET policy

#include <burst.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <thread>
#include <vector>

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

template <typename T>
using Handle = std::unique_ptr<T, void (*)(T *)>;

// Calls a function that makes a handle, and owns the result or throws.
template <typename T, typename Create, typename... Arguments>
Handle<T> make(void (*free)(T *), Create create, Arguments... arguments) {
    T *handle;
    burst_error error;
    if (create(arguments..., &handle, &error) != BURST_OK) throw std::runtime_error(error.message);
    return {handle, free};
}

class Policy {
public:
    Policy(const char *socket, const char *name) : execution_(open(socket, name)) {}

    // False if there is no action by the deadline; `why` then gives the cause.
    bool act(const std::vector<float> &observation, std::vector<float> &action, Clock::time_point deadline) {
        void *input;
        const void *output;
        size_t count;
        if (burst_execution_input(execution_.get(), 0, BURST_F32, &input, &count, &error_)) return false;
        if (count != observation.size()) throw std::runtime_error("the policy is for another robot");
        std::copy(observation.begin(), observation.end(), static_cast<float *>(input));

        // On Linux, steady_clock is CLOCK_MONOTONIC.
        auto deadline_ns = static_cast<uint64_t>(deadline.time_since_epoch() / 1ns);
        if (burst_execution_run(execution_.get(), deadline_ns, &error_)) return false;

        if (burst_execution_output(execution_.get(), 0, BURST_F32, &output, &count, &error_)) return false;
        if (count != action.size()) throw std::runtime_error("the policy is for another robot");
        std::copy_n(static_cast<const float *>(output), count, action.begin());
        return true;
    }

    const char *why() const { return error_.message; }

private:
    static Handle<burst_execution> open(const char *socket, const char *name) {
        burst_connect_options options{};
        options.reconnect = true;
        auto device = make(burst_device_free, burst_device_connect, socket, &options);
        auto model = make(burst_model_free, burst_model_open, device.get(), name);
        auto session = make(burst_session_free, burst_session_open, model.get(), nullptr);
        return make(burst_execution_free, burst_execution_create, session.get());
    }

    Handle<burst_execution> execution_;
    burst_error error_{};
};

int main(int argc, char **argv) try {
    if (argc != 3) {
        std::cerr << "usage: " << argv[0] << " SOCKET MODEL\n";
        return 2;
    }
    constexpr auto period = 2ms, budget = 1ms;
    constexpr int ticks = 500;
    Policy policy(argv[1], argv[2]);

    // Stands in for a quadruped, whose observation ends with its last action.
    std::vector<float> observation(48), action(12);
    int missed = 0;
    auto tick = Clock::now();
    for (int count = 0; count < ticks; count++) {
        std::this_thread::sleep_until(tick += period);
        std::copy_backward(action.begin(), action.end(), observation.end());
        if (!policy.act(observation, action, Clock::now() + budget)) {
            std::fill(action.begin(), action.end(), 0.0f);  // Stand still.
            missed++;
        }
    }

    std::cout << ticks - missed << " actions on time, " << missed << " missed\n";
    if (missed > 0) std::cout << "the last miss: " << policy.why() << '\n';
    return missed == ticks;
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
