# KITTI against virtual KITTI 2. The paper uses a fixed list over all scenes and variants; this spreads evenly.
familiar: {resize: [192, 640]}
unfamiliar: {resize: [192, 640]}
patterns: ["Scene*/*/frames/rgb/Camera_0/*.jpg"]
spread: 300
