"""Two-legged robots with the built-in biped's proportions, and a row of hinges for each ball joint."""


def _row(name, start, axes, inside):
    for index, axis in reversed(list(enumerate(axes))):
        direction = " ".join(str(int(axis == one)) for one in "xyz")
        inside = f"""<body name="{name}_{axis}" pos="{"0 0 -0.005" if index else start}">
            <joint name="{name}_{axis}" axis="{direction}" range="-150 150" armature=".02"/>
            <geom size="0.02" contype="0" conaffinity="0"/>{inside}</body>"""
    return inside


def _bone(end, radius=0.03):
    return f'<geom type="capsule" size="{radius}" fromto="0 0 0 {end}"/>'


def _arm(side, y, t_pose, forearm, hands):
    upper, axis = (f"0 {0.225 * y} 0", "0 0 1") if t_pose else ("0 0 -0.225", "0 1 0")
    forearm = f"0 {0.22 * y} 0" if t_pose else forearm
    hand = f'<body name="{side}_hand" pos="{forearm}"/>' if hands else ""
    elbow = f"""<body name="{side}_elbow" pos="{upper}">
        <joint name="{side}_elbow" axis="{axis}" range="-150 150"
        armature=".02"/>{_bone(forearm)}{hand}</body>
        """
    return _row(f"{side}_shoulder", f"0 {0.16 * y} 0.28", "yx" if t_pose else "yxz", elbow)


def humanoid(
    sides=(("left", 1), ("right", -1)),
    arms=True,
    t_pose=False,
    forearm="0 0 -0.22",
    hands=True,
    waist="zxy",
    neck=False,
    thigh=0.03,
    tied=False,
):
    legs = upper = ties = ""
    for side, y in sides:
        sole = '<geom type="box" size=".1 .05 .03" pos=".03 0 -.03"/>'
        foot = _row(f"{side}_ankle", "0 0 -0.335", "yx", sole)
        shin = _row(f"{side}_knee", "0 0 -0.335", "y", _bone("0 0 -.25") + foot)
        flesh = f'<geom type="capsule" size="{thigh}" fromto="0 0 -.2 0 0 -.3"/>'
        legs += _row(f"{side}_hip", f"0 {0.09 * y} 0.005", "yxz", flesh + shin)
        if arms:
            upper += _arm(side, y, t_pose, forearm, hands)
        if tied:
            joints = f'joint1="{side}_ankle_y" joint2="{side}_knee_y"'
            ties += f'<joint name="tie_{side}" {joints} polycoef="0 -.5 0 0 0"/>'
    if neck:
        upper += _row("neck", "0 0 0.35", "zy", '<geom size=".06" pos="0 0 .08"/>')
    chest = f'<body name="chest"><geom size=".08" pos="0 0 .2"/></body>{upper}'
    trunk = _row("waist", "0 0 0.13", waist, chest) if waist else f'<body pos="0 0 .12">{chest}</body>'
    return f"""<mujoco><worldbody><body name="pelvis"><freejoint/><geom size="0.08"/>{legs}{trunk}</body>
        </worldbody><equality>{ties}</equality></mujoco>"""
