"""trtexec's flags that no option stands for, from sampleOptions.cpp of TensorRT 8.6 to 11.5."""

# They time, log, save or check. With them or without, the engine is built and run in the same way.
NO_EFFECT = frozenset(
    f"--{name}"
    for group in (
        "verbose profilingVerbosity nvtxMode monitorMemory percentile avgRuns",
        "dumpProfile dumpLayerInfo dumpOutput dumpRefit dumpOptimizationProfile dumpRawBindingsToFile",
        "exportTimes exportProfile exportLayerInfo exportOutput separateProfileRun",
        "saveEngine skipInference buildOnly explicitBatch getPlanVersionOnly asyncFileReader",
        "iterations duration warmUp sleepTime idleTime timeDeserialize timeRefit avgTiming minTiming",
        "useSpinWait noSpinWait useCudaGraph noCudaGraph threads streams infStreams exposeDMA",
        "noDataTransfers includeDataTransfers useManagedMemory persistentCacheRatio allocationStrategy",
        "timingCacheFile noBuilderCache noCompilationCache errorOnTimingCacheMiss runtimeCacheFile",
        "tempdir tempfileControls setPluginsToSerialize ignoreParsedPluginLibs excludeLeanRuntime",
        "loadRefOutputs atol rtol accuracyAlgorithm accuracyThreshold refPair",
        "useGpu deferWeightsLoading rtxCudaGraphStrategy",
        # Both kinds of kernels are run, whichever this chooses.
        "specializeStrategyDS",
        # These act only beside a flag that is refused.
        "allowGPUFallback calibProfile minShapesCalib optShapesCalib maxShapesCalib weightStreamingBudget",
        "dumpCheckerBlob loadCheckerBlob saveEngineSo loadEngineSo dlaWorkspaceAllocationStrategy",
        "tuningSearch tuningCacheFile tuningResultFile tuningTimeOut saveAllEngines dryRun continue",
    )
    for name in group.split()
)

# They lead to other kernels or other values, unless they have the value given here, which is the default.
OTHER_ENGINE: dict[str, str | None] = {
    **dict.fromkeys(
        f"--{name}"
        for group in (
            "best int8 fp8 int4 calib explicitPrecision directIO inputIOFormats outputIOFormats",
            "tacticSources preview heuristic distributiveIndependence decomposableAttentions",
            "refit refitFromOnnx weightless stripWeights stripAllWeights allowWeightStreaming",
            "vc versionCompatible leanDLLPath pi pluginInstanceNorm enablePluginOverride",
            "markDebug markUnfusedTensorsAsDebugTensors saveDebugTensors saveAllDebugTensors",
            "layerPrecisions layerOutputTypes",
            "layerDeviceTypes buildDLAStandalone adjustForDLA reportCapabilityDLA",
            "uint8AsymmetricQuantizationDLA safe restricted consistency safetyPlugins dumpKernelText",
            "cpuOnly remoteAutoTuningConfig setBuildRoute tuneBuildRoutes tuneBuildRouteFile",
            "computeCapabilities greenContext independentWeightLayouts reference remoteConfig",
            "batch maxBatch deploy model uff uffInput uffNHWC",
        )
        for name in group.split()
    ),
    "--sparsity": "disable",
    "--hardwareCompatibilityLevel": "none",
    "--runtimePlatform": "SameAsBuild",
    "--useRuntime": "full",
    "--useDLACore": "-1",
    "--maxTactics": "-1",
    "--maxAuxStreams": "-1",
    "--tilingOptimizationLevel": "0",
    "--l2LimitForTiling": "-1",
    "LD_PRELOAD": "",
}
