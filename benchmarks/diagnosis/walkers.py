"""Public walking policies, each in a MuJoCo environment with its controller's gains and scales.

The files are those of unitreerobotics/unitree_rl_gym, unitree_mujoco and fan-ziqi/rl_sar.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np

FOLDER = Path(__file__).resolve().parents[3] / "shared/robots"
SUBSTEPS, SUBSTEP_SECONDS, GAIT_SECONDS = 10, 0.002, 0.8
GYRO_SCALE, SPEED_SCALE = 0.25, 0.05
NOISE = {"base_ang_vel": 0.04, "projected_gravity": 0.008, "joint_pos": 0.003, "joint_vel": 0.25}
HUMANOID = "base_ang_vel projected_gravity command joint_pos joint_vel actions phase"


def both_legs(parts: str) -> list[str]:
    return [f"{side}_{part}" for side in ("left", "right") for part in parts.split()]


def four_legs(order: str) -> list[str]:
    return [f"{leg}_{part}" for leg in order.split() for part in ("hip", "thigh", "calf")]


@dataclasses.dataclass(frozen=True)
class Robot:
    """Gains, angles and scales repeat until every joint has one."""

    policy: str
    xml: str
    joints: list[str]
    default_angles: Sequence[float]
    stiffness: Sequence[float]
    damping: Sequence[float]
    height: float
    terms: str = HUMANOID
    action_scale: Sequence[float] = (0.25,)
    command_scale: Sequence[float] = (2, 2, 0.25)
    top_speed: Sequence[float] = (0.8, 0.4, 0.8)
    frames: int = 1  # of history, the newest first
    torque: float | None = None  # by default the model's
    sole: Sequence[float] | None = (
        None  # heel, toe, half width and depth, for a foot that is a mesh
    )

    def each(self, values: Sequence[float]) -> np.ndarray:
        return np.resize(np.array(values, float), len(self.joints))

    def frame_names(self) -> list[str]:
        parts = dict.fromkeys(("joint_pos", "joint_vel", "actions"), self.joints)
        parts["phase"] = ["sin", "cos"]
        return [f"{term}/{part}" for term in self.terms.split() for part in parts.get(term, "xyz")]

    def columns(self, term: str) -> np.ndarray:
        return np.flatnonzero([name.startswith(f"{term}/") for name in self.frame_names()])

    def names(self) -> dict[str, list[str]]:
        ages = ["/", *(f"[-{age}]/" for age in range(1, self.frames))]
        features = [name.replace("/", age) for age in ages for name in self.frame_names()]
        return {"observations": features, "actions": self.joints}


_GO2 = {"xml": "go2/go2.xml", "height": 0.34, "action_scale": (0.125, 0.25, 0.25)}
# fmt: off
TUNED_ON = {
    "G1": Robot(
        "g1/motion.pt", "g1/g1_12dof.xml",
        both_legs("hip_pitch hip_roll hip_yaw knee ankle_pitch ankle_roll"),
        (-0.1, 0, 0, 0.3, -0.2, 0), (100, 100, 100, 150, 40, 40), (2, 2, 2, 4, 2, 2), 0.793,
    ),
    "Go2, HIMLoco": Robot(
        "go2/himloco.pt", joints=four_legs("FL FR RL RR"), stiffness=(40,), damping=(1,),
        default_angles=(0.1, 0.8, -1.5, -0.1, 0.8, -1.5, 0.1, 1, -1.5, -0.1, 1, -1.5),
        terms="command base_ang_vel projected_gravity joint_pos joint_vel actions",
        top_speed=(1, 0.6, 1), frames=6, torque=33.5, **_GO2,
    ),
}
HELD_OUT = {
    "H1": Robot(
        "h1/motion.pt", "h1/h1.xml", both_legs("hip_yaw hip_roll hip_pitch knee ankle"),
        (0, 0, -0.1, 0.3, -0.2), (150, 150, 150, 200, 40), (2, 2, 2, 4, 2), 1.05,
        sole=(-0.06, 0.17, 0.02, 0.06),
    ),
    "H1-2": Robot(
        "h1_2/motion.pt", "h1_2/h1_2_12dof.xml",
        both_legs("hip_yaw hip_pitch hip_roll knee ankle_pitch ankle_roll"),
        (0, -0.16, 0, 0.36, -0.2, 0), (200, 200, 200, 300, 40, 40), (2.5, 2.5, 2.5, 4, 2, 2), 1.03,
        sole=(-0.08, 0.17, 0.04, 0.04),
    ),
    "Go2, robot_lab": Robot(
        "go2_more/robot_lab/policy.pt", joints=four_legs("FR FL RR RL"), stiffness=(20,),
        damping=(0.5,), default_angles=(0, 0.8, -1.5), command_scale=(1, 1, 1),
        terms="base_ang_vel projected_gravity command joint_pos joint_vel actions",
        top_speed=(1, 0.6, 1), torque=23.5, **_GO2,
    ),
}
# fmt: on


@dataclasses.dataclass(frozen=True)
class Slip:
    """The policy sees `frame[sources] * factors + offsets`. Action i drives joint `driven[i]`."""

    sources: np.ndarray
    factors: np.ndarray
    offsets: np.ndarray
    driven: np.ndarray
    strengths: np.ndarray  # of the actions
    held: Sequence[int] = ()  # columns that keep an old value
    held_from: int = 0
    renewed_every: int = 0
    other: str | None = None  # a slip of a frame of reference, or of the history's layout

    @staticmethod
    def none(robot: Robot) -> "Slip":
        size, joints = len(robot.frame_names()), len(robot.joints)
        return Slip(
            np.arange(size), np.ones(size), np.zeros(size), np.arange(joints), np.ones(joints)
        )

    def history_order(self, robot: Robot) -> np.ndarray:
        places = np.arange(robot.frames * len(self.sources)).reshape(robot.frames, -1)
        if self.other == "history by term":
            return np.concatenate(
                [places[:, robot.columns(t)].ravel() for t in robot.terms.split()]
            )
        return (places[::-1] if self.other == "history reversed" else places).ravel()


def build_model(robot: Robot) -> mujoco.MjModel:
    """Gives the robot on a floor, with balls for its meshes, and a PD motor at each joint."""
    spec = mujoco.MjSpec.from_file(str(FOLDER / robot.xml))
    meshes = [geom for geom in spec.geoms if geom.meshname]
    for part in (*meshes, *spec.meshes, *spec.keys, *spec.sensors, *spec.actuators):
        spec.delete(part)
    feet = [body for body in spec.bodies if not body.bodies]
    for body in spec.bodies[1:] if robot.terms == HUMANOID else ():
        if body in feet and robot.sole:
            heel, toe, width, depth = robot.sole
            for x, y in (heel, width), (heel, -width), (toe, width), (toe, -width):
                body.add_geom(size=[0.005, 0, 0], pos=[x, y, -depth])
        elif "ankle" not in body.name:
            body.add_geom(size=[0.1 if body.name == "pelvis" else 0.05, 0, 0], pos=body.ipos)
    for geom in spec.geoms:
        geom.contype, geom.conaffinity = 0, 1  # so that it touches only the floor
    plane = {"type": mujoco.mjtGeom.mjGEOM_PLANE, "size": [0, 0, 1], "friction": [0.8, 0.005, 1e-4]}
    spec.worldbody.add_geom(name="floor", priority=2, condim=3, **plane)
    gains = zip(robot.joints, robot.each(robot.stiffness), robot.each(robot.damping), strict=True)
    for joint, stiffness, damping in gains:
        motor = spec.add_actuator(target=f"{joint}_joint", trntype=mujoco.mjtTrn.mjTRN_JOINT)
        motor.set_to_position(stiffness, damping)
        if robot.torque:
            motor.forcerange = -robot.torque, robot.torque
    spec.option.timestep, spec.option.iterations = SUBSTEP_SECONDS, 20
    return spec.compile()


class Walker(gym.Env):
    """With `real`, that seed gives it other masses, gains and friction, noise and a delay."""

    step_dt = SUBSTEPS * SUBSTEP_SECONDS

    def __init__(
        self,
        robot: Robot,
        hangs: bool = False,
        real: int | None = None,
        slip: Slip | None = None,
        steering: Sequence[float] | None = None,
    ) -> None:
        self.robot, self.hangs, self.is_real = robot, hangs, real is not None
        self.slip, self.steering = slip or Slip.none(robot), steering
        self.model = model = build_model(robot)
        self.data, joints = mujoco.MjData(model), model.actuator_trnid[:, 0]
        self.angles, self.speeds = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        self.default, self.scale = robot.each(robot.default_angles), robot.each(robot.action_scale)
        self.order = self.slip.history_order(robot)
        if self.is_real:
            random = np.random.default_rng(real)
            heavier = random.uniform(0.9, 1.15, model.nbody)
            model.body_mass[:] *= heavier
            model.body_inertia[:] *= heavier[:, None]
            model.geom("floor").friction[0] = random.uniform(0.5, 1.1)
            model.actuator_gainprm[:, 0] *= random.uniform(0.92, 1.08, model.nu)
            model.actuator_biasprm[:, 1] = -model.actuator_gainprm[:, 0]
            model.dof_frictionloss[:] *= random.uniform(0.8, 1.5, model.nv)
            mujoco.mj_setConst(model, self.data)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.order.shape)
        self.action_space = gym.spaces.Box(-100, 100, (model.nu,))

    def reset(self, *, seed: int | None = None, options: None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        data, half_yaw = self.data, self.np_random.uniform(-np.pi, np.pi) / 2
        mujoco.mj_resetData(self.model, data)
        data.qpos[2:7] = (
            self.robot.height + 0.3 * self.hangs,
            np.cos(half_yaw),
            0,
            0,
            np.sin(half_yaw),
        )
        data.qpos[self.angles] = self.default + self.np_random.uniform(-0.03, 0.03, self.model.nu)
        data.ctrl[:] = self.default
        mujoco.mj_forward(self.model, data)
        self.time, self.action, self.place = 0, np.zeros(self.model.nu), data.subtree_com[1].copy()
        self.command, self.history = (
            np.zeros(3),
            np.zeros((self.robot.frames, len(self.slip.sources))),
        )
        return self.observe(), {}

    def observe(self) -> np.ndarray:
        data, slip, random = self.data, self.slip, self.np_random
        if self.time % 100 == 0:
            is_used = random.random(3) < ([0.9, 0.4, 0.6] if self.is_real else 1)
            self.goal = self.steering or random.uniform(-1, 1, 3) * self.robot.top_speed * is_used
        self.command += (self.goal - self.command) * (0.08 if self.is_real else 1)
        turn = rotation(np.roll(data.qpos[3:7], -(slip.other == "quaternion as xyzw")))
        gyro = (
            turn @ data.qvel[3:6] if slip.other == "gyro in the world's frame" else data.qvel[3:6]
        )
        phase = 2 * np.pi * self.time * self.step_dt / GAIT_SECONDS
        terms = {
            "base_ang_vel": gyro,
            "projected_gravity": -turn[2],
            "command": self.command * self.robot.command_scale,
            "joint_pos": data.qpos[self.angles] - self.default,
            "joint_vel": data.qvel[self.speeds],
            "actions": self.action,
            "phase": [np.sin(phase), np.cos(phase)],
        }
        for term, noise in NOISE.items():
            terms[term] = random.normal(terms[term], noise * self.is_real)
        terms["base_ang_vel"] *= GYRO_SCALE
        terms["joint_vel"] *= SPEED_SCALE
        frame = np.concatenate([terms[term] for term in self.robot.terms.split()])
        frame = (frame[slip.sources] * slip.factors + slip.offsets).clip(-100, 100)
        is_renewed = slip.renewed_every and self.time % slip.renewed_every == 0
        if self.time > slip.held_from and not is_renewed:
            frame[list(slip.held)] = self.history[0, list(slip.held)]
        self.history = np.vstack([frame, self.history[:-1]])
        return self.history.ravel()[self.order].astype(np.float32)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        data, self.action = self.data, np.clip(action, -100, 100)
        targets = self.default.copy()
        targets[self.slip.driven] += (
            self.action * self.slip.strengths * self.scale[self.slip.driven]
        )
        for half in range(2):
            if half or not self.is_real:  # which is a delay of 10 ms
                data.ctrl[:] = targets
            if self.hangs:
                self.pull_on_the_harness()
            mujoco.mj_step(self.model, data, SUBSTEPS // 2)
        self.time += 1
        has_fallen = data.xmat[1, 8] < 0.5 or data.qpos[2] < 0.35 * self.robot.height
        return self.observe(), 0.0, bool(has_fallen), self.time >= 500, {}

    def pull_on_the_harness(self) -> None:
        """Springs carry the robot at its centre of mass, and hold it roughly upright."""
        data, mass, turn = self.data, self.model.body_subtreemass[1], rotation(self.data.qpos[3:7])
        force = mass * (50 * (self.place - data.subtree_com[1]) - 6 * data.qvel[:3] + [0, 0, 9.81])
        torque = (
            mass
            * self.robot.height
            * (3 * np.cross(turn[:, 2], [0, 0, 1]) - 0.1 * turn @ data.qvel[3:6])
        )
        data.xfrc_applied[1] = (
            *force,
            *(torque + np.cross(data.subtree_com[1] - data.xipos[1], force)),
        )


def rotation(quaternion: np.ndarray) -> np.ndarray:
    mujoco.mju_quat2Mat(matrix := np.zeros(9), quaternion)
    return matrix.reshape(3, 3)
